// From the wide kernel's sums to its output.
#pragma once

#include "gpu/runs.cuh"
#include "ops/grouped/sm90/shared.cuh"

namespace sennit::grouped::sm90 {

using gpu::kRun;
using gpu::Run;

// Lane 4g + q of warp w holds, in value 4j + i of a box, row 16w + g + 8 (i / 2) and weight 8j + 2q + i % 2.
using Sums = float[2][kBox / 2];

// Each warp works alone. Its words turn, 128 bytes of each row at a time, where the tile's last stage had
// those rows.
class Epilogue {
 public:
  static constexpr int kChunks = kDepth / 16;

  SENNIT_DEVICE Epilogue(Stage& stage, int rows, const Sums& sums)
      : sums(sums), first_row_(thread() / kLanes * 16), bytes_(stage.rows[first_row_]), rows_(rows) {}

  const Sums& sums;

  // `half` is i / 2 above.
  SENNIT_DEVICE int row(int half) const { return first_row_ + half * 8 + thread() % kLanes / 4; }
  SENNIT_DEVICE bool has_rows() const { return gpu::lanes_any(first_row_ < rows_); }

  // word(chunk, half) is a lane's word in 16 bytes of its row. Calls use(i, row, chunk, those of lanes q = 0
  // to 3) for the rows that exist, where i tells a lane's calls apart.
  template <class Word, class Use>
  SENNIT_DEVICE void exchange(Word word, Use use) const {
    const int lane = thread() % kLanes;
    SENNIT_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      gpu::store_matrices(at(lane % 16, chunk + lane / 16),
                          {word(chunk, 0), word(chunk, 1), word(chunk + 1, 0), word(chunk + 1, 1)});
    }
    __syncwarp();
    gpu::Words words[kEach];
    SENNIT_UNROLL
    for (int i = 0; i < kEach; ++i) words[i] = gpu::load(at(own_row(i), lane % kChunks));
    __syncwarp();
    SENNIT_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first_row_ + own_row(i) < rows_) use(i, first_row_ + own_row(i), lane % kChunks, words[i]);
    }
  }

  // Stores the tile's first `columns`, a multiple of 8. A row starts at out + start_of(row).
  template <class StartOf>
  SENNIT_DEVICE void store_bf16(uint16_t* out, int columns, StartOf start_of) const {
    if (!has_rows()) return;
    uint16_t* starts[kEach];
    SENNIT_UNROLL
    for (int i = 0; i < kEach; ++i) starts[i] = out + start_of(min(first_row_ + own_row(i), rows_ - 1));
    SENNIT_UNROLL
    for (int left = 0; left < 2 * kBox; left += kChunks * kRun) {
      const auto pair = [&](int chunk, int half) {
        const float* values = sums[left / kBox] + left % kBox / 2 + chunk * 4 + half * 2;
        return gpu::pack_bf16(values[0], values[1]);
      };
      exchange(pair, [&](int i, int, int chunk, const gpu::Words& run) {
        if (left + chunk * kRun < columns) gpu::store(starts[i] + left + chunk * kRun, run);
      });
    }
  }

  // Calls use(row, its first weight in the tile, a run in fp32).
  template <class Use>
  SENNIT_DEVICE void for_each_run(Use use) const {
    constexpr int kRuns = kDepth / sizeof(Run);  // of a row, at a time
    if (!has_rows()) return;
    const int lane = thread() % kLanes;
    SENNIT_UNROLL
    for (int left = 0; left < 2 * kBox; left += kRuns * kRun) {
      SENNIT_UNROLL
      for (int i = 0; i < kRuns * 2; ++i) {
        const float* values = sums[left / kBox] + left % kBox / 2 + i * 2;
        reinterpret_cast<float2*>(at(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2))[lane % 2] = {values[0],
                                                                                                   values[1]};
      }
      __syncwarp();
      SENNIT_NO_UNROLL
      for (int row = lane / kRuns; row < min(rows_ - first_row_, 16); row += kLanes / kRuns) {
        const gpu::Words halves[2]{gpu::load(at(row, lane % kRuns * 2)),
                                   gpu::load(at(row, lane % kRuns * 2 + 1))};
        use(first_row_ + row, left + lane % kRuns * kRun, bits_as<Run>(halves));
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kEach = 16 * kChunks / kLanes;

  // Of the warp's 16.
  SENNIT_DEVICE static int own_row(int i) { return i * (kLanes / kChunks) + thread() % kLanes / kChunks; }
  SENNIT_DEVICE uint8_t* at(uint32_t row, uint32_t chunk) const {
    return bytes_ + row * kDepth + (chunk ^ row % 8) * 16;
  }

  int first_row_;
  uint8_t* bytes_;
  int rows_;
};

}  // namespace sennit::grouped::sm90
