// The FP8 GEMM for any GPU, any scales and any number of batches. A block owns a tile of one batch's result,
// and no block waits for another.
//
// Each group, which is 32 of K, is multiplied from zero and scaled. A step's four groups are added in fp32,
// and then the steps, all in their order. Both tiles do just that, so they give the same bits.
#include "ops/gemm/portable/general_large.cuh"
#include "ops/gemm/portable/general_small.cuh"

namespace sennit::gemm::portable {

extern "C" __global__ void __launch_bounds__(kLargeThreads)
    SENNIT_LARGE(const __grid_constant__ ProductParams p) {
  GeneralLargeTile tile(gpu::in_place(p));
  with_types(gpu::in_place(p), [&]<Type kA, Type kB> { tile.add_steps<kA, kB>(); });
  tile.write();
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    SENNIT_SMALL(const __grid_constant__ ProductParams p) {
  GeneralSmallTile tile(gpu::in_place(p));
  tile.add_steps();
  tile.write();
}

}  // namespace sennit::gemm::portable
