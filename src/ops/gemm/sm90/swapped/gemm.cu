// The Hopper GEMM for few tokens, where reading the weights is all the work. The operands are swapped, since
// a wgmma has 64 rows but as few as 8 columns. It is built once for each tiling.
//
//   consumers      multiply a tile with wgmma, then write it.
//   loader warp    keeps a ring of stages full, by TMA.
//   prefetch warp  brings weights to L2 while the previous kernel runs.
//   scale warps    add each step's scales to its stage, and cast its tokens if they come in 16 bits.
//
// Blocks meet only within a cluster, which the hardware starts as a whole, and only in shared memory.
// So nothing waits for a block that is not running, and a launch leaves no state for a replay to find.
#include "ops/gemm/sm90/swapped/epilogue.cuh"
#include "ops/gemm/sm90/swapped/loader.cuh"
#include "ops/gemm/sm90/swapped/scales.cuh"

namespace sennit::gemm::sm90::swapped {

SENNIT_DEVICE void consume(const Arguments& a, const Split& split, Shared& shared, int warp) {
  Mainloop mainloop(a, split, shared, warp);
  Epilogue epilogue(a.product, split, shared, warp);
  gpu::TileScheduler(Tiles{a.product}).for_each_tile([&](Tile tile) {
    epilogue.prepare(tile);
    gpu::pdl_wait();
    ResultWriter writer(a.product.call);
    epilogue.load_terms();
    Sums sums;
    mainloop.run(sums);
    epilogue.write(sums, writer);
    writer.publish_amax();
  });
}

// Each of an SM's four schedulers has 512 registers a lane. A tiling that never casts leaves room for a block
// of the cast's, which would else wait for the last product to end, and hold up the next one's prefetch.
constexpr int kRegisters =
    (kTiling.casts() ? 512 : 384) / kTiling.blocks_per_sm() / ceil_div(kTiling.threads(), 4 * kLanes) / 8 * 8;

// The widest products need more, which the other two warpgroups give up.
constexpr bool kMovesRegisters = kValues == 32;
static_assert(!kMovesRegisters || (kRegisters == 128 && kTiling.threads() == 384));

extern "C" __global__ void __maxnreg__(kRegisters) SENNIT_NAME(const __grid_constant__ Arguments a) {
  extern __shared__ Shared shared[];
  const int warp = gpu::warp();
  if (warp < 2 && gpu::elect_one()) init_barriers(a, *shared, warp);
  if (warp == kConsumerWarps && gpu::elect_one()) {
    gpu::prefetch_map(a.weights);
    prefetch_maps(a.product, a.tokens, kTokens);
  }
  const Split split(a.product.call.k, a.product.splits);
  __syncthreads();
  if (a.product.splits > 1) gpu::cluster_arrive();

  if (warp < kConsumerWarps) {
    if constexpr (kMovesRegisters) gpu::grow_registers<168>();
    return consume(a, split, *shared, warp);
  }
  if constexpr (kMovesRegisters) gpu::shrink_registers<104>();
  if (warp > kConsumerWarps + 1) {
    ScaleWarp(a, split, *shared, warp - kConsumerWarps - 2).run();
  } else if (warp > kConsumerWarps) {
    prefetch_weights(a, split, *shared);
  } else {
    load_operands(a, split, *shared);
  }
  if (a.product.splits > 1) gpu::cluster_wait();
}

}  // namespace sennit::gemm::sm90::swapped
