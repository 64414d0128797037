// The three warps that feed the Hopper GEMM.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/gemm/sm90/scheduler.cuh"
#include "ops/gemm/values.cuh"

namespace sennit::gemm::sm90 {

// One thread.
template <class Tiles>
SENNIT_DEVICE void load_operands(const Arguments& a, const Work<Tiles>& work, Shared& shared) {
  // Before the wait the weights may only be prefetched: the previous kernel may be writing them.
  gpu::prefetch_map(a.tokens);
  gpu::prefetch_map(a.weights);
  const int first_weight =
      work.likely_first_tile().weight + (kShare == Share::kWeights ? work.rank * kWeights / 2 : 0);
  SENNIT_NO_UNROLL
  for (int step = work.first_step; step < min(work.end_step, work.first_step + a.prefetched_steps); ++step) {
    gpu::prefetch_tile(a.weights, step * kDepth, first_weight);
  }
  gpu::pdl_sync();

  const auto pipeline = operand_pipeline(shared);
  gpu::RingCursor<kStages> ring;
  work.for_each_tile([&](Tile tile) {
    pipeline.produce(work.first_step, work.end_step, ring, [&](int step, uint32_t stage) {
      uint64_t& full = pipeline.expect(stage, a.stage_bytes);
      const auto load = [&](bool halved, auto& rows, const TensorMap& map, uint32_t first, bool once) {
        const uint32_t half = work.rank * (sizeof(rows) / kDepth / 2);
        if (halved) return gpu::load_tile_for_pair(rows[half], map, step * kDepth, first + half, full);
        if (once) return gpu::load_tile_once(rows, map, step * kDepth, first, full);
        gpu::load_tile(rows, map, step * kDepth, first, full);
      };
      load(kShare == Share::kWeights, shared.stages[stage].weights, a.weights, tile.weight,
           a.weights_read_once != 0);
      load(kShare == Share::kTokens, shared.stages[stage].tokens, a.tokens, tile.token, false);
    });
  });
}

// One warp. The weights' scales come a step to a lane. The tokens' come by TMA where their layout
// allows, and else, more slowly, a word at a time. Indices past the end repeat the last.
template <class Tiles>
SENNIT_DEVICE void load_block_scales(const Arguments& a, const Work<Tiles>& work, Shared& shared) {
  static_assert(kLanes + kStages <= kScaleRing);
  const ProductParams& p = a.call;
  const int lane = gpu::lane();
  const auto pipeline = operand_pipeline(shared);
  gpu::RingCursor<kStages> ring;
  uint32_t steps_done = 0;
  work.for_each_tile([&](Tile tile) {
    for (int first = work.first_step; first < work.end_step; first += kLanes) {
      const int end = min(first + kLanes, work.end_step);
      float scales[kChunks];
      SENNIT_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        scales[i] =
            *p.scale_b.at(min(first + lane, end - 1), min(tile.weight + i * kChunk, p.n - 1U) / kScaleBlock);
      }
      const auto copy_tokens = [&](int step, uint32_t stage) {
        if (a.scales_by_tma != 0) {
          if (!gpu::elect_one()) return;
          gpu::barrier_expect_more(pipeline.full[stage], kTokens * sizeof(float));
          return gpu::load_tile(shared.token_scales[stage], a.token_scales, tile.token, step,
                                pipeline.full[stage]);
        }
        SENNIT_NO_UNROLL
        for (uint32_t i = lane; i < kTokens; i += kLanes) {
          gpu::copy_word_async(&shared.token_scales[stage][i],
                               p.scale_a.at(min(tile.token + i, p.m - 1U), step));
        }
        gpu::barrier_await_copies(pipeline.full[stage]);
      };
      // The first step's tokens start before the loads above are awaited, and its arrival publishes them.
      pipeline.produce(first, first + 1, ring, [&](int step, uint32_t stage) {
        copy_tokens(step, stage);
        SENNIT_UNROLL
        for (int i = 0; i < kChunks; ++i)
          shared.chunk_scales[(steps_done + lane) % kScaleRing][i] = scales[i];
        __syncwarp();
        if (gpu::elect_one()) pipeline.commit(stage);
      });
      if (a.scales_by_tma != 0) {
        gpu::RingCursor<kStages> own = ring;
        if (gpu::elect_one()) {
          pipeline.produce(first + 1, end, own, [&](int step, uint32_t stage) {
            uint64_t& full = pipeline.expect(stage, kTokens * sizeof(float));
            gpu::load_tile(shared.token_scales[stage], a.token_scales, tile.token, step, full);
          });
        }
        __syncwarp();
        ring.advance(end - first - 1);
      } else {
        pipeline.produce(first + 1, end, ring, [&](int step, uint32_t stage) {
          copy_tokens(step, stage);
          __syncwarp();
          if (gpu::elect_one()) pipeline.commit(stage);
        });
      }
      steps_done += end - first;
    }
  });
  gpu::commit_copies();
  gpu::wait_for_copies<0>();
}

// One warp.
template <class Tiles>
SENNIT_DEVICE void load_terms(const ProductParams& p, const Work<Tiles>& work, Shared& shared) {
  gpu::RingCursor<2> ring;
  work.for_each_tile([&](Tile tile) {
    Terms& terms = shared.terms[ring.index];
    terms_pipeline(shared).acquire(ring);
    constexpr int kTokenLoads = ceil_div(kTokens, kLanes);
    float token_scales[kTokenLoads];
    SENNIT_UNROLL
    for (int i = 0; i < kTokenLoads; ++i)
      token_scales[i] = row_scale(p, min(tile.token + i * kLanes + gpu::lane(), p.m - 1U));
#pragma unroll 2
    for (uint32_t i = gpu::lane(); i < kWeights; i += kLanes) {
      const int weight = min(tile.weight + i, p.n - 1U);
      terms.weights[i] = {column_scale(p, weight), bias_at(p, weight)};
    }
    SENNIT_UNROLL
    for (int i = 0; i < kTokenLoads; ++i) {
      if (i * kLanes + gpu::lane() < kTokens) terms.token_scales[i * kLanes + gpu::lane()] = token_scales[i];
    }
    terms_pipeline(shared).commit(ring.index);
    ring.advance();
  });
}

}  // namespace sennit::gemm::sm90
