// From the grouped product's sums to its output, or to runs of eight neighbours in a row.
#pragma once

#include "gpu/runs.cuh"
#include "ops/grouped/sm90/steps.cuh"

namespace sennit::grouped::sm90 {

using gpu::kRun;
using gpu::Run;

// A thread's sums are of two weights and many rows. They turn, some rows at a time, in the spent boxes of the
// tile's last stage.
class Epilogue {
 public:
  static constexpr int kRowLanes = kBox / kRun;
  static constexpr int kWideRows = sizeof(Stage::boxes[0]) / (kBox * sizeof(float));  // in a round
  static constexpr int kPairsAtOnce = kWideRows * kRowLanes / kConsumers;

  SENNIT_DEVICE Epilogue(Stage& stage, Seat seat, int rows, const Sums& sums)
      : stage_(stage), seat_(seat), rows_(rows), sums_(sums) {}

  // Before the stage is released.
  SENNIT_DEVICE void finish() const {
    if (has_staged_) gpu::fence_for_tma();
  }

  // The first weight, in a box, of this thread's runs.
  SENNIT_DEVICE static int weight() { return thread() % kRowLanes * kRun; }
  SENNIT_DEVICE int weight_in_tile() const { return seat_.box * kBox + weight(); }

  // Stores the tile's first `columns`, a multiple of 8. A row starts at out + start_of(row).
  template <class StartOf>
  SENNIT_DEVICE void store_bf16(uint16_t* out, int columns, StartOf start_of) {
    if (rows_ <= kUnit) return store_one_unit(out, columns, start_of);
    const int column = weight_in_tile();
    for_each_packed_run([&](int row, const gpu::Words& run) {
      if (column < columns) gpu::store(out + column + start_of(row), run);
    });
  }

  // Calls use(row in the tile, its run). The boxes do not wait for each other.
  template <class Use>
  SENNIT_DEVICE void for_each_run(Use use) {
    for_each_round([&] { sync_box(seat_.box); },
                   [&](int first) {
                     SENNIT_NO_UNROLL
                     for (int row = own_row<kBoxThreads>(); row < min(rows_ - first, kWideRows);
                          row += kPassRows)
                       use(first + row, run_at(seat_.box, row));
                   });
  }

  // Calls use(rows, the first box's runs, the second's), in whole warps. Rows past the last hold anything.
  template <class Use>
  SENNIT_DEVICE void for_each_pair_of_runs(Use use) {
    for_each_round(sync_consumers, [&](int first) {
      if (!gpu::lanes_any(first + own_row<kConsumers>() < rows_)) return;
      int rows[kPairsAtOnce];
      Run runs[2][kPairsAtOnce];
      SENNIT_UNROLL
      for (int i = 0; i < kPairsAtOnce; ++i) {
        const int row = own_row<kConsumers>() + i * kConsumers / kRowLanes;
        rows[i] = first + row;
        runs[0][i] = run_at(0, row);
        runs[1][i] = run_at(1, row);
      }
      use(rows, runs[0], runs[1]);
    });
  }

 private:
  static constexpr int kPassRows = kBoxThreads / kRowLanes;

  SENNIT_DEVICE static uint32_t thread() { return gpu::afresh(static_cast<int>(threadIdx.x)); }

  template <int kAmong>
  SENNIT_DEVICE static int own_row() {
    return thread() % kAmong / kRowLanes;
  }

  // With no barrier, which a tile of short K would feel.
  template <class StartOf>
  SENNIT_DEVICE void store_one_unit(uint16_t* out, int columns, StartOf start_of) const {
    const int lane = thread() % kLanes;
    const int first = seat_.box * kBox + thread() % kBoxThreads / kLanes * 16 + lane % 4 * 2;
    SENNIT_UNROLL
    for (int done = 0; done < kUnit; done += 8) {
      if (done > 0 && done >= rows_) break;
      const int row = done + lane / 4;
      uint16_t* own = out + first + start_of(min(row, rows_ - 1));
      SENNIT_UNROLL
      for (int i = 0; i < kWaves * 2; ++i) {
        const float* values = sums_[i / 2] + done / 2 + i % 2 * 2;
        const uint32_t pair = gpu::transposed(gpu::pack_bf16(values[0], values[1]));
        const int further = i / 2 * kWaveWeights + i % 2 * 8;
        if (row < rows_ && first + further < columns)
          gpu::store_global(reinterpret_cast<uint32_t*>(own + further), pair);
      }
    }
  }

  // As for_each_run, in bf16.
  template <class Use>
  SENNIT_DEVICE void for_each_packed_run(Use use) {
    has_staged_ = true;
    constexpr int kRoundRows = 2 * kWideRows;
    constexpr int kRowBytes = kBox * 2;
    const int lane = thread() % kLanes;
    // The second pair of matrices is of the other wave, or else of the next eight rows.
    const int chunk = (kWaves > 1 ? lane / 16 * 8 : 0) + thread() % kBoxThreads / kLanes * 2 + lane / 8 % 2;
    uint8_t* to = stage_.boxes[seat_.box] + (lane % 8 + (kWaves > 1 ? 0 : lane / 16 * 8)) * kRowBytes +
                  (chunk ^ lane % 8) * 16;
    const int row = own_row<kBoxThreads>();
    const uint8_t* from = stage_.boxes[seat_.box] + row * kRowBytes + (lane % kRowLanes ^ row % 8) * 16;
    SENNIT_UNROLL
    for (int first = 0; first < kMostRows; first += kRoundRows) {
      if (first >= rows_) break;
      const auto for_each_unit = [&](auto use_unit) {
        sync_box(seat_.box);
        SENNIT_UNROLL
        for (int done = 0; done < min(kRoundRows, kMostRows - first); done += kUnit) {
          if (first + done >= rows_) break;
          use_unit(done);
        }
      };
      for_each_unit([&](int done) {
        SENNIT_UNROLL
        for (int own = done; own < done + kUnit; own += kUnit / kWaves) {
          const auto pack = [&](int pair, int i) {
            const float* values = sums_[pair % kWaves] + (first + own) / 2 + pair / kWaves * 4 + i;
            return gpu::pack_bf16(values[0], values[1]);
          };
          gpu::store_matrices_transposed(to + own * kRowBytes,
                                         {pack(0, 0), pack(0, 2), pack(1, 0), pack(1, 2)});
        }
      });
      for_each_unit([&](int done) {
        gpu::Words runs[kUnit / kPassRows];
        SENNIT_UNROLL
        for (int i = 0; i < kUnit / kPassRows; ++i)
          runs[i] = gpu::load(from + (done + i * kPassRows) * kRowBytes);
        SENNIT_UNROLL
        for (int i = 0; i < kUnit / kPassRows; ++i) {
          if (const int own = first + done + i * kPassRows + row; own < rows_) use(own, runs[i]);
        }
      });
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

  template <int kFirst = 0>
  SENNIT_DEVICE void turn(int first) const {
    if constexpr (kFirst + kWideRows < kMostRows) {
      if (first != kFirst) return turn<kFirst + kWideRows>(first);
    }
    const auto own = [&](int half) {
      const uint32_t weight = gpu::afresh(seat_.weight(0, half));
      return quad_at(seat_.box, thread() % 4 * 2, weight / kRun, weight % kRun / 4) + weight % 4;
    };
    float* const halves[2]{own(0), own(1)};
    SENNIT_UNROLL
    for (int done = 0; done < min(kWideRows, kMostRows - kFirst); done += 8) {
      if (done > 0 && kFirst + done >= rows_) break;
      SENNIT_UNROLL
      for (int i = 0; i < kWaves * 4; ++i)
        halves[i % 4 / 2][(done + i % 2) * kBox + i / 4 * kWaveWeights / 2] =
            sums_[i / 4][(kFirst + done) / 2 + i % 4];
    }
  }

  template <class Sync, class Use>
  SENNIT_DEVICE void for_each_round(Sync sync, Use use) {
    has_staged_ = true;
    SENNIT_NO_UNROLL
    for (int first = 0; first < rows_; first += kWideRows) {
      sync();
      turn(first);
      sync();
      use(first);
    }
  }

  Stage& stage_;
  Seat seat_;
  int rows_;
  const Sums& sums_;
  bool has_staged_ = false;
};

}  // namespace sennit::grouped::sm90
