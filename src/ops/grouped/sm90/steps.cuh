// What the consumers' loops over K share.
#pragma once

#include "ops/gemm/sm90/promotion.cuh"
#include "ops/grouped/sm90/shared.cuh"

namespace sennit::grouped::sm90 {

inline constexpr int kWaveWeights = 64;

// Lane 4g + q of warp w holds, in value 4j + i of a wave, its weight 16w + g + 8 (i / 2) and row 8j + 2q + i
// % 2.
using Sums = float[kWaves][kMostRows / 2];

// Where a consumer thread works. What passes through an exchange stays in a register: see MatrixDescriptor.
struct Seat {
  int box;
  int first_wave;         // in the box
  uint32_t first_weight;  // in the box
  uint32_t quarter;       // q

  SENNIT_DEVICE explicit Seat(int warp)
      : box(warp / (kBoxThreads / kLanes)),
        first_wave(warp % (kBoxThreads / kLanes) / 4),
        first_weight(gpu::from_lane(warp % (kBoxThreads / kLanes) * 16 + gpu::lane() / 4, gpu::lane())),
        quarter(gpu::from_lane(gpu::lane() % 4, gpu::lane())) {}

  // `half` is i / 2 above.
  SENNIT_DEVICE int weight(int wave, int half) const { return first_weight + wave * kWaveWeights + half * 8; }
};

// The scales of a thread's rows.
template <int kRows>
class RowScales {
 public:
  static constexpr int kPairs = kRows / 8;

  SENNIT_DEVICE RowScales(const float* all, const Seat& seat)
      : own_(reinterpret_cast<const float2*>(all) + seat.quarter) {}

  // Eight bytes at a time, which a warp gets in one pass. Sixteen would take four.
  SENNIT_DEVICE void load() {
    SENNIT_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(pairs_[i].x), "=f"(pairs_[i].y)
                   : "r"(gpu::shared_address(own_ + i * 4))
                   : "memory");
    }
  }

  // Adds a wave's product, with the weights' scale folded into these or given for the thread's two.
  SENNIT_DEVICE void promote(float (&part)[kRows / 2], float* sums) const {
    gemm::sm90::promote(part, [&](int i) { return of(i); }, *reinterpret_cast<float (*)[kRows / 2]>(sums));
  }
  SENNIT_DEVICE void promote(float (&part)[kRows / 2], float2 weights, float* sums) const {
    gemm::sm90::promote(
        part, [&](int i) { return of(i) * (i % 4 < 2 ? weights.x : weights.y); },
        *reinterpret_cast<float (*)[kRows / 2]>(sums));
  }

 private:
  SENNIT_DEVICE float of(int value) const {
    return value % 2 == 0 ? pairs_[value / 4].x : pairs_[value / 4].y;
  }

  const float2* own_;
  float2 pairs_[kPairs];
};

// A consumer's way through the ring. A tile's first stage is full already, and its last is not released here.
struct Steps {
  Shared& shared;
  Seat seat;
  gpu::RingCursor<kStages>& ring;
  Sums& sums;

  SENNIT_DEVICE gpu::MatrixDescriptor rows(uint32_t stage) const {
    return gpu::MatrixDescriptor::of(shared.stages[0].rows).in_stage<sizeof(Stage)>(stage);
  }

  SENNIT_DEVICE void release(uint32_t stage) const {
    if (gpu::elect_one()) pipeline(shared).release(stage);
  }
};

}  // namespace sennit::grouped::sm90
