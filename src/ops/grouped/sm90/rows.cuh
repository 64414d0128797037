// How a producer warp gathers a tile's rows and their scales, from wherever they lie.
#pragma once

#include "ops/grouped/sm90/scales.cuh"

namespace sennit::grouped::sm90 {

// A lane knows the line of every 32nd place in a stage. Places past the tile's last row repeat it or keep
// anything, which stays in their own sums.
class RowLoader {
 public:
  static constexpr int kEach = kPlaces / kLanes;
  using Bits = uint32_t[kEach];

  // line_of(row) is where one of the product's rows lies in the operand.
  template <class LineOf>
  SENNIT_DEVICE void find(const Job& job, bool is_double, LineOf line_of) {
    SENNIT_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (!can_exist(i * kLanes, is_double)) continue;
      const int row = row_at(i * kLanes, is_double) + gpu::afresh(gpu::lane());
      lines_[i] = line_of(job.first_row + min(row, job.rows - 1));
    }
  }

  // Zeros follow the end of a row. As in CUTLASS, the stage's barrier alone orders cp.async before a wgmma.
  SENNIT_DEVICE void copy(const Layer& layer, int rows, bool is_double, int k, Stage& stage) const {
    constexpr int kChunks = kDepth / 16;
    constexpr int kAtOnce = kLanes / kChunks;
    const int lane = gpu::afresh(gpu::lane());
    const int row = lane / kChunks;
    uint8_t* const to[2]{stage.rows[row] + (lane % kChunks ^ row) * 16,
                         stage.rows[row + kAtOnce] + (lane % kChunks ^ (row + kAtOnce)) * 16};
    SENNIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = k + (is_double ? half * kDepth : 0) + lane % kChunks * 16;
      const uint8_t* column = layer.rows + min(first, layer.row_bytes - 16);
      asm volatile("" : "+l"(column));  // so that it is worked out once
      const int end = rows + (is_double ? half * kPlaces / 2 : 0);
      SENNIT_UNROLL
      for (int place = half * kPlaces / 2; place < (half + 1) * kPlaces / 2; place += kUnit) {
        if (!can_exist(place, is_double) || place >= end) break;
        uint32_t lines[kUnit / kAtOnce];
        SENNIT_UNROLL
        for (int i = 0; i < kUnit / kAtOnce; ++i)
          lines[i] = gpu::from_lane(lines_[place / kLanes], place % kLanes + i * kAtOnce + row);
        SENNIT_UNROLL
        for (int i = 0; i < kUnit / kAtOnce; ++i)
          gpu::copy_or_zero_async(to[i % 2] + (place + i / 2 * 8) * kDepth,
                                  column + uint64_t{lines[i]} * layer.row_stride, first < layer.row_bytes);
      }
    }
  }

  SENNIT_DEVICE void load_scales(const Layer& layer, bool is_double, int k, Bits& bits) const {
    SENNIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const ScaleColumn<false> column(layer.row_scales, 0,
                                      min(k + (is_double ? half * kDepth : 0), layer.k - 1));
      SENNIT_UNROLL
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
        if (can_exist(i * kLanes, is_double)) bits[i] = column.load(lines_[i]);
      }
    }
  }

  // Times a factor for each half of the places.
  SENNIT_DEVICE static void publish_scales(const Layer& layer, bool is_double, const Bits& bits,
                                           float2 factors, float* to) {
    SENNIT_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (!can_exist(i * kLanes, is_double)) continue;
      to[i * kLanes + gpu::lane()] =
          gemm::decode_scale(bits[i], layer.row_scales.format.type) * (i < 2 ? factors.x : factors.y);
    }
  }

 private:
  SENNIT_DEVICE static int row_at(int place, bool is_double) {
    return is_double ? place % (kPlaces / 2) : place;
  }
  SENNIT_DEVICE static bool can_exist(int place, bool is_double) {
    return row_at(place, is_double) < kMostRows;
  }

  uint32_t lines_[kEach];
};

}  // namespace sennit::grouped::sm90
