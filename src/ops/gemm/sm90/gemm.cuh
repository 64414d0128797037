// The FP8 GEMM on Hopper: persistent, warp-specialised, and built once for each tiling.
//
//   consumers (1 or 2 warpgroups)  multiply a tile with wgmma, 128 of K at a step, then write it.
//   operand warp                   keeps a ring of stages full, by TMA.
//   block scale warp               adds each step's block scales to its stage.
//   terms warp                     fetches each tile's other scales and bias ahead of its epilogue.
//
// Blocks meet only within a cluster, which the hardware starts as a whole, and only in shared memory.
// So nothing waits for a block that is not running, and a launch leaves no state for a replay to find.
#pragma once

#include "ops/gemm/sm90/epilogue.cuh"
#include "ops/gemm/sm90/producer.cuh"

namespace sennit::gemm::sm90 {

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
  if (role == 1 && a.scales_by_tma != 0 && gpu::elect_one()) gpu::prefetch_map(a.token_scales);
  gpu::pdl_sync();
  if (role == 1 && a.call.recipe == Recipe::kBlock) load_block_scales(a, work, shared);
  if (role == 2 && Epilogue::needs_terms(a.call)) load_terms(a.call, work, shared);
}

template <class Tiles>
SENNIT_DEVICE void consume(const Arguments& a, const Work<Tiles>& work, Shared& shared, int warp) {
  if (a.store_by_tma != 0 && threadIdx.x == 0) gpu::prefetch_map(a.out);
  gpu::pdl_sync();
  Mainloop mainloop(a.call, work, shared, warp);
  Epilogue epilogue(a, shared, warp);
  const bool split = !kPaired && a.splits > 1;  // then each cluster has one tile
  work.for_each_tile_as_warp([&](Tile tile) {
    Sums sums;
    mainloop.run(sums);
    if (!split || add_splits(a, work, shared, warp, sums)) epilogue.write(tile, sums);
  });
  epilogue.finish();
  if (kPaired || split) gpu::cluster_sync();  // other blocks may still signal or read this one
}

// `Tiles` is made from the arguments and the block's rank, as DenseTiles is.
template <class Tiles>
SENNIT_DEVICE void gemm(const Arguments& a) {
  extern __shared__ Shared shared[];
  const int warp = gpu::warp();
  if (warp == 0) init_pipelines(a.call, *shared);
  fill_absent_scales(a.call, *shared);
  const Work<Tiles> work(a);
  __syncthreads();
  if constexpr (kPaired) gpu::cluster_sync();

  if (warp >= kConsumerWarps) {
    if constexpr (kMovesRegisters) gpu::shrink_registers<kProducerRegisters>();
    produce(a, work, *shared, warp - kConsumerWarps);
  } else {
    if constexpr (kMovesRegisters) gpu::grow_registers<kConsumerRegisters>();
    consume(a, work, *shared, warp);
  }
}

}  // namespace sennit::gemm::sm90
