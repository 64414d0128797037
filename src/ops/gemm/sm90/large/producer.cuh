// The large GEMM's operands and its tiles' terms, on their way to shared memory.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/gemm/sm90/large/scheduler.cuh"

namespace sennit::gemm::sm90::large {

// One thread. Until the previous kernel has finished the weights may only be prefetched: it may be writing
// them.
template <class Tiles>
SENNIT_DEVICE void prefetch_weights(const Arguments& a, const Work<Tiles>& work) {
  const Tile tile = work.likely_first_tile();
  const int first = tile.weight + (kShare == Share::kWeights ? work.rank * kWeights / 2 : 0);
  SENNIT_NO_UNROLL
  for (int step = work.first_step; step < min(work.end_step, work.first_step + a.prefetched_steps); ++step)
    gpu::prefetch_tile(a.weights, gpu::Coordinates(step * kDepth, first, tile.batch));
}

// One thread. The tokens' scales come from it too, or the first step's would queue behind a ring of operands.
template <class Tiles>
SENNIT_DEVICE void load_operands(const Arguments& a, const Work<Tiles>& work, Shared& shared) {
  const auto pipeline = operand_pipeline(shared);
  const uint32_t token = kShare == Share::kTokens ? work.rank * kLoadedTokens : 0;
  const uint32_t weight = kShare == Share::kWeights ? work.rank * kWeights / 2 : 0;
  gpu::RingCursor<kStages> ring;
  work.for_each_tile([&](Tile tile) {
    const uint32_t bytes = (tokens_from(a.product, tile.token, kTokens) + kWeights) * kDepth +
                           (a.scales == TokenScales::kTma ? sizeof(shared.token_scales[0]) : 0);
    const TensorMap& tokens = map_for(a.product, a.tokens, tile.token + token, kLoadedTokens);
    gpu::pdl_wait();
    pipeline.produce(work.first_step, work.end_step, ring, [&](int step, uint32_t index) {
      Stage& stage = shared.stages[index];
      uint64_t& full = pipeline.expect(index, bytes);
      const auto load = [&](Share halved, void* to, const TensorMap& map, gpu::Coordinates at) {
        if (kShare == halved) return gpu::load_tile_for_pair(to, map, at, full);
        gpu::load_tile(to, map, at, full);
      };
      const gpu::Coordinates weights(step * kDepth, tile.weight + weight, tile.batch);
      if (!kPaired && a.weights_read_once != 0) {
        gpu::load_tile_once(stage.weights, a.weights, weights, full);
      } else {
        load(Share::kWeights, stage.weights[weight], a.weights, weights);
      }
      if (tile.token + token < a.product.batch_tokens)
        load(Share::kTokens, stage.tokens[token], tokens,
             gpu::Coordinates(step * kDepth, tile.token + token, tile.batch));
      if (a.scales != TokenScales::kTma) return;
      load(Share::kTokens, shared.token_scales[index][token], a.token_scales,
           kGroups == 1 ? gpu::Coordinates(tile.token + token, step, 0)
                        : gpu::Coordinates(step * kGroups, tile.token + token, tile.batch));
    });
  });
}

// One warp.
SENNIT_DEVICE void load_terms(const TileLines& lines, gpu::RingCursor<2>& ring, Shared& shared) {
  Terms& terms = shared.terms[ring.index];
  terms_pipeline(shared).acquire(ring);
  constexpr int kTokenLoads = kTokens / kLanes;
  float token_scales[kTokenLoads];
  SENNIT_UNROLL
  for (int i = 0; i < kTokenLoads; ++i)
    token_scales[i] = lines.token_term(i * kLanes + gpu::afresh(gpu::lane()));
#pragma unroll 2
  for (uint32_t i = gpu::lane(); i < kWeights; i += kLanes) terms.weights[i] = lines.weight_terms(i);
  SENNIT_UNROLL
  for (int i = 0; i < kTokenLoads; ++i) terms.token_scales[i * kLanes + gpu::lane()] = token_scales[i];
  terms_pipeline(shared).commit(ring.index);
  ring.advance();
}

}  // namespace sennit::gemm::sm90::large
