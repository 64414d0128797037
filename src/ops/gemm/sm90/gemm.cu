// The dense Hopper GEMM's entry point, for one tiling.
#include "ops/gemm/sm90/gemm.cuh"

namespace sennit::gemm::sm90 {

extern "C" __global__ void __launch_bounds__(kTiling.threads(), kTiling.blocks_per_sm())
    SENNIT_NAME(const __grid_constant__ Arguments a) {
  gemm<DenseTiles>(a);
}

}  // namespace sennit::gemm::sm90
