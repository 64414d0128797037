// The grouped product's shared memory.
#pragma once

#include "gpu/pipeline.cuh"
#include "gpu/sync.cuh"
#include "ops/grouped/sm90/params.h"

namespace sennit::grouped::sm90 {

using gemm::kGroup;
using gpu::kLanes;

inline constexpr int kStages = 4;
inline constexpr int kMostRows = SENNIT_MOST_ROWS;  // of a tile
inline constexpr bool kWide = kMostRows == kWideRows;
inline constexpr int kThreads = threads_for(kMostRows);
inline constexpr int kConsumers = kThreads - kStages * kLanes;  // threads
inline constexpr int kGroups = kDepth / kGroup;

inline constexpr int kPlaces = 128;  // for rows, in a stage. A second step has the second half.

// Only the narrow kernels have MXFP4. A stage then holds two steps.
SENNIT_DEVICE bool is_mxfp4(const Layer& layer) { return !kWide && layer.weight_type == Type::kE2m1Pair; }

// What is made from it is not kept through a tile, where no register is free.
SENNIT_DEVICE uint32_t thread() { return gpu::afresh(static_cast<int>(threadIdx.x)); }

// A block's piece of work: some rows of one group by two boxes of its weights, over all of K or a part.
struct alignas(16) Tile {
  int32_t rows;  // 0 after the last tile
  int32_t steps;
  int32_t layer;
  int32_t across;
  int32_t first_row;
  int32_t part;
  int32_t parts;
  int32_t first_part;  // among the parts of all tiles
};

// A box's MXFP4 scales of one step, as e8m0 codes.
struct alignas(4) Exponents {
  // Below the largest of the box or the weight. The padding spreads the groups over the banks.
  uint8_t offsets[kGroups][kBox + 8];
  uint8_t largest[kBox];  // unless they are folded
};

struct alignas(8) StageScales {
  float rows[kGroups][kPlaces];  // by boxes, or where they have a scale for each group by those
  union {
    float weights[kGroups][2 * kBox];
    Exponents exponents[2][2];  // by steps and boxes
  };
};

struct Stage {
  uint8_t boxes[2][kBox * kDepth];
  uint8_t rows[kPlaces][kDepth];
};

struct alignas(1024) Shared {
  Stage stages[kStages];
  StageScales scales[kStages];
  int32_t tags[kStages][kMostRows];  // whatever the kernel's epilogue wants to know of each row
  Tile tiles[kStages];
  gpu::Vector<Promotion, 2> promotions[kStages][2];  // of MXFP4, by boxes and steps
  uint64_t full[kStages];
  uint64_t empty[kStages];
  int32_t first_rows[kMostGroups + 2];   // of each group, and then the end of the last
  int32_t first_tiles[kMostGroups + 2];  // likewise, counted down the rows
  int2 of_warps[kThreads / kLanes];
  uint32_t notes[kConsumers / 2];            // for the kernel's epilogue
  int32_t note_counts[kConsumers / kLanes];  // likewise, and zero at first
  int32_t is_last_part;
};
static_assert(sizeof(Shared) <= kSharedBytes);

SENNIT_DEVICE gpu::Pipeline<kStages> pipeline(Shared& shared) { return {{shared.full}, shared.empty}; }

SENNIT_DEVICE void sync_consumers() { gpu::NamedBarrier<kConsumers>{1}.sync(); }

}  // namespace sennit::grouped::sm90
