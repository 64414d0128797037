// Where a consumer thread of a narrow kernel works.
#pragma once

#include "ops/grouped/sm90/steps.cuh"

namespace sennit::grouped::sm90 {

inline constexpr int kBoxThreads = kConsumers / 2;

// Lane 4g + q of a box's warp w holds, in value 4j + i, its weight 16w + g + 8 (i / 2) and row 8j + 2q + i
// % 2.
using Sums = float[kMostRows / 2];

// What passes through an exchange stays in a register: see MatrixDescriptor.
struct Seat {
  int box;
  int warpgroup;          // in the box
  uint32_t first_weight;  // likewise
  uint32_t quarter;       // q

  SENNIT_DEVICE explicit Seat(int warp)
      : box(warp / (kBoxThreads / kLanes)),
        warpgroup(warp % (kBoxThreads / kLanes) / 4),
        first_weight(gpu::from_lane(warp % (kBoxThreads / kLanes) * 16 + gpu::lane() / 4, gpu::lane())),
        quarter(gpu::from_lane(gpu::lane() % 4, gpu::lane())) {}

  // `half` is i / 2 above.
  SENNIT_DEVICE int weight(int half) const { return first_weight + half * 8; }
};

}  // namespace sennit::grouped::sm90
