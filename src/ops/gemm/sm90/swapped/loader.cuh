// How the swapped GEMM's operands come: the weights to L2 first, and then both to the stages.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/gemm/sm90/swapped/shared.cuh"

namespace sennit::gemm::sm90::swapped {

// One warp, until the first stage is full. Before the previous kernel has finished the weights may only be
// prefetched, since it may be writing them. A burst would delay all that it has still to do, and the first
// loads too, so this keeps below the memory's pace.
SENNIT_DEVICE void prefetch_weights(const Arguments& a, const Split& split, Shared& shared) {
  StepCursor at(a.product, split);
  uint32_t due = gpu::cycles();
  for (int left = a.prefetch.most_steps; left > 0 && !at.is_done(); --left, at.advance(1)) {
    if (gpu::elect_one()) gpu::prefetch_tile(a.weights, at.weights());
    due += a.prefetch.pace;
    if (gpu::barrier_wait_until(shared.full[0], 0, due)) return;
  }
}

// One warp. Its loop sets the pace where the weights are in L2, so it has as few instructions as can be.
template <bool kCasts, bool kReadOnce>
SENNIT_DEVICE void load_operands(const Arguments& a, const Split& split, Shared& shared) {
  gpu::RingCursor<kStages> ring;
  gpu::TileScheduler(Tiles{a.product}).for_each_tile([&](Tile tile) {
    const uint32_t token_bytes = tokens_from(a.product, tile.token, kTokens) * kDepth * (kCasts ? 2 : 1);
    const TensorMap& tokens = map_for(a.product, a.tokens, tile.token, kTokens);
    gpu::pdl_wait();
    pipeline(shared).produce(split.first_step, split.end_step, ring, [&](int step, uint32_t index) {
      if (!gpu::elect_one()) return;
      Stage& stage = shared.stages[index];
      uint64_t& full = pipeline(shared).expect(index, sizeof(stage.weights) + (kCasts ? 0 : token_bytes));
      if (kCasts) gpu::barrier_expect(shared.uncast_full[index], token_bytes);
      gpu::load_tile(stage.tokens, tokens, gpu::Coordinates(step * kDepth, tile.token, tile.batch),
                     kCasts ? shared.uncast_full[index] : full);
      const gpu::Coordinates at(step * kDepth, tile.weight, tile.batch);
      if (kReadOnce) return gpu::load_tile_once(stage.weights, a.weights, at, full);
      gpu::load_tile(stage.weights, a.weights, at, full);
    });
  });
}

SENNIT_DEVICE void load_operands(const Arguments& a, const Split& split, Shared& shared) {
  if (casts(a)) return load_operands<true, true>(a, split, shared);
  if (a.product.tiles.token_tiles == 1) return load_operands<false, true>(a, split, shared);
  load_operands<false, false>(a, split, shared);
}

}  // namespace sennit::gemm::sm90::swapped
