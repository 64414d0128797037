// The FP8 GEMM for any GPU and any K. A block owns a tile of the result, and no block waits for another.
//
// Each step, which is 128 of K, is multiplied from zero by gpu::multiply. The steps are then scaled and added
// in fp32, in their order. Both tiles do just that in a batch-invariant call, so they give the same bits.
#include "ops/gemm/portable/large.cuh"
#include "ops/gemm/portable/small.cuh"

namespace sennit::gemm::portable {

extern "C" __global__ void __launch_bounds__(kLargeThreads)
    SENNIT_LARGE(const __grid_constant__ ProductParams p) {
  multiply_large_tile(gpu::in_place(p));
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    SENNIT_SMALL(const __grid_constant__ ProductParams p) {
  SmallTile tile(gpu::in_place(p));
  tile.add_steps();
  tile.write();
}

}  // namespace sennit::gemm::portable
