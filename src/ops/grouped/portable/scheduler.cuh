// Which tiles a block of a grouped product has. It works them out from the groups' ends, on the device.
#pragma once

#include "gpu/memory.cuh"
#include "gpu/scan.cuh"
#include "ops/grouped/portable/params.h"

namespace sennit::grouped::portable {

// Rows that are all of one group.
struct RowTile {
  int group;
  int first;
  int rows;  // 0 past the last tile
};

// By the whole block. Each thread counts one group's tiles. end_of(g) does not fall as g grows.
template <class EndOf>
SENNIT_DEVICE RowTile find_tile(int index, int groups, EndOf end_of) {
  constexpr int kWarps = kThreads / gpu::kLanes;
  __shared__ int of_warp[kWarps];
  __shared__ RowTile found;
  SENNIT_NO_UNROLL
  for (int first_group = 0; first_group < groups; first_group += kThreads) {
    const int thread = gpu::afresh(static_cast<int>(threadIdx.x));
    const int group = first_group + thread;
    const int first = group > 0 && group < groups ? end_of(group - 1) : 0;
    const int end = group < groups ? end_of(group) : 0;
    const int tiles = ceil_div(end - first, kRows);
    const int in_warp = gpu::prefix_sum(tiles, thread % gpu::kLanes);
    if (thread % gpu::kLanes == gpu::kLanes - 1) of_warp[thread / gpu::kLanes] = in_warp;
    __syncthreads();
    int own = index - (in_warp - tiles);  // the tile's number in this thread's group
    SENNIT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < thread / gpu::kLanes) own -= of_warp[warp];
      index -= of_warp[warp];
    }
    if (own >= 0 && own < tiles) found = {group, first + own * kRows, min(end - first - own * kRows, kRows)};
    __syncthreads();
    if (index < 0) return found;
  }
  return {};
}

// Calls use(rows, the tile's number across) for each of this block's tiles, with a barrier before each.
template <class EndOf, class Use>
SENNIT_DEVICE void for_each_tile(int groups, EndOf end_of, uint32_t tiles_across, Use use) {
  uint32_t down = 0;
  SENNIT_NO_UNROLL
  for (uint32_t across = blockIdx.x;; across += gridDim.x) {
    down += across / tiles_across;
    across %= tiles_across;
    const RowTile tile = find_tile(static_cast<int>(down), groups, end_of);
    if (tile.rows == 0) return;
    use(tile, static_cast<int>(across));
  }
}

}  // namespace sennit::grouped::portable
