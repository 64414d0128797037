// From a narrow kernel's sums to its output, or to runs of eight neighbours in a row.
#pragma once

#include "gpu/runs.cuh"
#include "ops/grouped/sm90/narrow/seat.cuh"

namespace sennit::grouped::sm90 {

using gpu::kRun;
using gpu::Run;

// A thread's sums are of two weights and many rows. They turn in the spent boxes of the tile's last stage.
class Epilogue {
 public:
  SENNIT_DEVICE Epilogue(Stage& stage, Seat seat, int rows, const Sums& sums)
      : stage_(stage), seat_(seat), rows_(rows), sums_(sums) {}

  // Before the stage is released.
  SENNIT_DEVICE void finish() const {
    if (has_staged_) gpu::fence_for_tma();
  }

  // The first weight, in a box, of this thread's runs.
  SENNIT_DEVICE static int weight() { return thread() % kRowLanes * kRun; }

  // Stores the tile's first `columns`, a multiple of 8. A row starts at out + start_of(row).
  template <class StartOf>
  SENNIT_DEVICE void store_bf16(uint16_t* out, int columns, StartOf start_of) {
    if (kMostRows == kUnit || rows_ <= kUnit) return store_one_unit(out, columns, start_of);
    has_staged_ = true;
    constexpr int kRowBytes = kBox * 2;
    const int lane = thread() % kLanes;
    const int chunk = thread() % kBoxThreads / kLanes * 2 + lane / 8 % 2;
    uint8_t* to = stage_.boxes[seat_.box] + (lane % 8 + lane / 16 * 8) * kRowBytes + (chunk ^ lane % 8) * 16;
    for_each_unit([&](int first) {
      gpu::store_matrices_transposed(
          to + first * kRowBytes, {pair(first, 0), pair(first, 1), pair(first + 8, 0), pair(first + 8, 1)});
    });
    const int row = thread() % kBoxThreads / kRowLanes;
    const int column = seat_.box * kBox + weight();
    const uint8_t* from = stage_.boxes[seat_.box] + row * kRowBytes + (lane % kRowLanes ^ row % 8) * 16;
    for_each_unit([&](int first) {
      const gpu::Words run = gpu::load(from + first * kRowBytes);
      if (first + row < rows_ && column < columns) gpu::store(out + column + start_of(first + row), run);
    });
  }

  // Calls use(row, the first box's run, the second's), in whole warps. Rows past the last hold anything.
  template <class Use>
  SENNIT_DEVICE void for_each_pair_of_runs(Use use) {
    static_assert(kMostRows <= 2 * kRoundRows && kConsumers == kRoundRows * kRowLanes);
    has_staged_ = true;
    SENNIT_NO_UNROLL
    for (int first = 0; first < min(rows_, kMostRows); first += kRoundRows) {
      sync_consumers();
      first == 0 ? turn<0>() : turn<kRoundRows>();
      sync_consumers();
      const int row = thread() / kRowLanes;
      if (gpu::lanes_any(first + row < rows_)) use(first + row, run_at(0, row), run_at(1, row));
    }
  }

 private:
  static constexpr int kRowLanes = kBox / kRun;
  static constexpr int kRoundRows = sizeof(Stage::boxes[0]) / (kBox * sizeof(float));

  // Of eight rows from `first`.
  SENNIT_DEVICE uint32_t pair(int first, int half) const {
    return gpu::pack_bf16(sums_[first / 2 + half * 2], sums_[first / 2 + half * 2 + 1]);
  }

  // Once the box's warps have all come here.
  template <class Use>
  SENNIT_DEVICE void for_each_unit(Use use) const {
    gpu::NamedBarrier<kBoxThreads>{2 + seat_.box}.sync();
    SENNIT_UNROLL
    for (int first = 0; first < kMostRows; first += kUnit) {
      if (first >= rows_) break;
      use(first);
    }
  }

  // With no barrier, which a tile of short K would feel.
  template <class StartOf>
  SENNIT_DEVICE void store_one_unit(uint16_t* out, int columns, StartOf start_of) const {
    const int lane = thread() % kLanes;
    const int column = thread() / kLanes * 16 + lane % 4 * 2;
    SENNIT_UNROLL
    for (int first = 0; first < kUnit; first += 8) {
      if (first > 0 && first >= rows_) break;
      const int row = first + lane / 4;
      uint16_t* own = out + column + start_of(min(row, rows_ - 1));
      SENNIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t values = gpu::transposed(pair(first, half));
        if (row < rows_ && column + half * 8 < columns)
          gpu::store_global(reinterpret_cast<uint32_t*>(own + half * 8), values);
      }
    }
  }

  // Four neighbours. Neither a warp's stores nor its loads meet in a bank.
  SENNIT_DEVICE float* quad_at(int box, uint32_t row, uint32_t run, uint32_t half) const {
    return reinterpret_cast<float*>(stage_.boxes[box]) + row * kBox +
           (half * kRowLanes + (run ^ half ^ row % 8 / 2 * 2)) * 4;
  }

  SENNIT_DEVICE Run run_at(int box, int row) const {
    const auto low = *reinterpret_cast<const float4*>(quad_at(box, row, weight() / kRun, 0));
    const auto high = *reinterpret_cast<const float4*>(quad_at(box, row, weight() / kRun, 1));
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  template <int kFirst>
  SENNIT_DEVICE void turn() const {
    const auto own = [&](int half) {
      const uint32_t weight = gpu::afresh(seat_.weight(half));
      return quad_at(seat_.box, thread() % 4 * 2, weight / kRun, weight % kRun / 4) + weight % 4;
    };
    float* const halves[2]{own(0), own(1)};
    SENNIT_UNROLL
    for (int done = 0; done < min(kRoundRows, kMostRows - kFirst); done += 8) {
      if (done > 0 && kFirst + done >= rows_) break;
      SENNIT_UNROLL
      for (int i = 0; i < 4; ++i) halves[i / 2][(done + i % 2) * kBox] = sums_[(kFirst + done) / 2 + i];
    }
  }

  Stage& stage_;
  Seat seat_;
  int rows_;
  const Sums& sums_;
  bool has_staged_ = false;
};

}  // namespace sennit::grouped::sm90
