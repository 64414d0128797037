// The Hopper GEMM for many tokens: persistent, warp-specialised, and built once for each tiling.
//
//   consumers (1 or 2 warpgroups)  multiply a tile with wgmma, 128 of K at a step, then write it.
//   operand warp                   keeps a ring of stages full, by TMA.
//   three scale warps              add each step's block scales to its stage. The last also fetches each
//                                  tile's other scales and bias ahead of its epilogue.
//
// Blocks meet only within a cluster, which the hardware starts as a whole, and only in shared memory.
// So nothing waits for a block that is not running, and a launch leaves no state for a replay to find.
#pragma once

#include "gpu/code_order.cuh"
#include "ops/gemm/sm90/large/epilogue.cuh"
#include "ops/gemm/sm90/large/producer.cuh"
#include "ops/gemm/sm90/large/scales.cuh"

namespace sennit::gemm::sm90::large {

// Large tiles hold their sums and one step's products at once, in registers that the producers give up.
constexpr bool kMovesRegisters = kValues > 32 && kConsumerWarps == 8;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;

template <class Tiles>
SENNIT_DEVICE void produce(const Arguments& a, const Work<Tiles>& work, Shared& shared, int role) {
  if (role == 0) {
    if (gpu::elect_one()) load_operands(a, work, shared);
    return;
  }
  if (role == 1) {
    if constexpr (kColumnScales) {
      load_column_scales(a.product, work, shared);
    } else {
      if (a.scales != TokenScales::kNone) load_weight_scales(a.product, work, shared);
    }
    return;
  }
  const bool loads_terms = role == 3 && needs_terms(a.product.call);
  if (role == 2 && gpu::elect_one()) prefetch_weights(a, work);
  __syncwarp();
  if (!loads_terms && !warps_load_token_scales(a)) return;
  TokenScaleLoader scales(a, work, shared, role - 2);
  gpu::RingCursor<2> terms_ring;
  work.for_each_tile([&](Tile tile) {
    if (warps_load_token_scales(a)) scales.load({a.product, tile});
    gpu::pdl_wait();
    if (loads_terms) load_terms({a.product, tile}, terms_ring, shared);
  });
  scales.finish();
}

template <bool kUsual, class Tiles>
SENNIT_DEVICE void consume(const Arguments& a, const Work<Tiles>& work, Shared& shared, int warp) {
  if (a.store_by_tma != 0 && threadIdx.x == 0) gpu::prefetch_map(a.out);
  gpu::pdl_sync();
  Mainloop mainloop(a.product.call, work, shared, warp);
  Epilogue epilogue(a, shared, warp);
  const bool split = !kPaired && a.product.splits > 1;  // then each cluster has one tile
  Sums sums;
  work.for_each_tile_as_warp([&](Tile tile) {
    mainloop.run<kUsual>(sums, [&](int wave) { epilogue.stage(sums, wave); }, [&] { epilogue.drain(); });
    if (!split || add_splits(a.product, work, shared, warp, sums)) epilogue.write(tile, sums);
  });
  epilogue.finish(sums);
  if (kPaired || split) gpu::cluster_sync();  // other blocks may still signal or read this one
}

// `Tiles` is made from the arguments and the block's rank, as DenseTiles is.
template <class Tiles>
SENNIT_DEVICE void gemm(const Arguments& a) {
  extern __shared__ Shared shared[];
  const int warp = gpu::warp();
  if (warp == 0 && gpu::elect_one()) init_pipelines(a, *shared);
  if (warp == kConsumerWarps && gpu::elect_one()) {
    gpu::prefetch_map(a.weights);
    prefetch_maps(a.product, a.tokens, kLoadedTokens);
    if (a.scales == TokenScales::kTma) gpu::prefetch_map(a.token_scales);
  }
  fill_absent_scales(a.product.call, *shared);
  const Work<Tiles> work(a);
  __syncthreads();
  if constexpr (kPaired) gpu::cluster_sync();

  SENNIT_FIRST_UNLESS (warp < kConsumerWarps) {
    if constexpr (kMovesRegisters) gpu::shrink_registers<kProducerRegisters>();
    return produce(a, work, *shared, warp - kConsumerWarps);
  }
  if constexpr (kMovesRegisters) gpu::grow_registers<kConsumerRegisters>();
  // Each has its own epilogue, so that the usual one need not lie behind the other types' mainloops.
  SENNIT_FIRST_UNLESS (rarer_type(a.product.call) > Type::kE4m3)
    return consume</*kUsual=*/true>(a, work, *shared, warp);
  consume</*kUsual=*/false>(a, work, *shared, warp);
}

}  // namespace sennit::gemm::sm90::large
