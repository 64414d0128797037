// The dense large GEMM's entry point, for one tiling.
#include "ops/gemm/sm90/large/gemm.cuh"

namespace sennit::gemm::sm90::large {

extern "C" __global__ void __launch_bounds__(kTiling.threads(), 1)
    SENNIT_NAME(const __grid_constant__ Arguments a) {
  gemm<DenseTiles>(a);
}

}  // namespace sennit::gemm::sm90::large
