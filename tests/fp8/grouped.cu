// The Hopper GEMM with other tiles: each group of tokens meets its own weights alone, as an expert's do.
#include "ops/gemm/sm90/large/gemm.cuh"

namespace sennit::gemm::sm90::large {

constexpr uint32_t kExperts = 4;

// Where each group's tiles of tokens end. The second group is empty.
__device__ uint32_t group_ends[kExperts] = {1, 1, 4, 6};

struct GroupedTiles {
  const Arguments& a;
  uint32_t rank;

  SENNIT_DEVICE uint32_t across() const { return a.product.tiles.weight_tiles.value / kExperts; }
  SENNIT_DEVICE uint32_t count() const {
    gpu::pdl_wait();
    return group_ends[kExperts - 1] * across();
  }

  SENNIT_DEVICE Tile at(uint32_t index) const {
    const uint32_t row = index / across();
    uint32_t group = 0;
    while (group < kExperts - 1 && row >= group_ends[group]) ++group;
    return {row * kTokens, (group * across() + index % across()) * kWeights, 0};
  }
};

extern "C" __global__ void __launch_bounds__(kTiling.threads(), 1)
    grouped(const __grid_constant__ Arguments a) {
  gemm<GroupedTiles>(a);
}

}  // namespace sennit::gemm::sm90::large
