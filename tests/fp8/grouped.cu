// The Hopper GEMM with other tiles: each group of tokens meets its own weights alone, as an expert's do.
#include "ops/gemm/sm90/gemm.cuh"

namespace sennit::gemm::sm90 {

constexpr uint32_t kGroups = 4;

// Where each group's tiles of tokens end. The second group is empty.
__device__ uint32_t group_ends[kGroups] = {1, 1, 4, 6};

struct GroupedTiles {
  const Arguments& a;
  uint32_t rank;

  SENNIT_DEVICE uint32_t across() const { return a.weight_tiles / kGroups; }
  SENNIT_DEVICE uint32_t count() const { return group_ends[kGroups - 1] * across(); }

  SENNIT_DEVICE Tile at(uint32_t index) const {
    const uint32_t row = index / across();
    uint32_t group = 0;
    while (group < kGroups - 1 && row >= group_ends[group]) ++group;
    return {row * kTokens, (group * across() + index % across()) * kWeights};
  }
};

extern "C" __global__ void __launch_bounds__(kTiling.threads(), kTiling.blocks_per_sm())
    grouped(const __grid_constant__ Arguments a) {
  gemm<GroupedTiles>(a);
}

}  // namespace sennit::gemm::sm90
