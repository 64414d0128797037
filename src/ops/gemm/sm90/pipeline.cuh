// The Hopper GEMM's shared memory, its order of tiles, and the three warps that feed it.
#pragma once

#include "gpu/pdl.cuh"
#include "gpu/sync.cuh"
#include "gpu/tma.cuh"
#include "ops/gemm/sm90/params.h"
#include "ops/gemm/values.cuh"

namespace sennit::gemm::sm90 {

using gpu::kLanes;

// Each object is built for one tiling.
inline constexpr Tiling kTiling{SENNIT_TOKENS, SENNIT_WEIGHTS, SENNIT_STAGES, SENNIT_SLOTS,
                                static_cast<Share>(SENNIT_SHARE)};
inline constexpr int kTokens = kTiling.tokens;
inline constexpr int kWeights = kTiling.weights;
inline constexpr int kStages = kTiling.stages;
inline constexpr int kSlots = kTiling.slots;
inline constexpr Share kShare = kTiling.share;
inline constexpr bool kSwapped = kTiling.swapped();
inline constexpr bool kPaired = kShare != Share::kTile;
inline constexpr int kConsumerWarps = kTiling.consumers() * 4;

inline constexpr int kChunk = kTiling.chunk();
inline constexpr int kChunks = kWeights / kChunk;
inline constexpr int kPiece = kTiling.piece();

// What a tile's sums are multiplied by and added to.
struct alignas(16) Terms {
  float token_scales[kTokens];
  float2 weights[kWeights];  // the scale and the bias
};

struct alignas(1024) Shared {
  struct {
    uint8_t tokens[kTokens][kDepth];
    uint8_t weights[kWeights][kDepth];
  } stages[kStages];
  uint8_t slots[kConsumerWarps][kSlots][kTiling.slot_bytes()];
  float token_scales[kStages][round_up(kTokens, 32)];  // TMA writes at multiples of 128 bytes
  alignas(16) float chunk_scales[kScaleRing][kTiling.chunk_pitch()];
  Terms terms[2];
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t terms_full[2];
  uint64_t terms_empty[2];
};
static_assert(sizeof(Shared) <= kTiling.shared_bytes() && kTiling.shared_bytes() <= 227 * 1024);

struct Tile {
  uint32_t token;
  uint32_t weight;
};

// This block's tiles, and its steps along K in each.
class Work {
 public:
  SENNIT_DEVICE explicit Work(const Arguments& a) : a_(a), rank(gpu::cluster_rank()) {
    const uint32_t steps = ceil_div<uint32_t>(a.call.k, kDepth);
    first_step = kPaired ? 0 : static_cast<int>(steps * rank / a.splits);
    end_step = static_cast<int>(kPaired ? steps : steps * (rank + 1) / a.splits);
  }

  template <class Body>
  SENNIT_DEVICE void for_each_tile(Body body) const {
    const uint32_t tiles = static_cast<uint32_t>(a_.token_tiles) * a_.weight_tiles;
    for (uint32_t i = first_index(); i < tiles; i += cuda::ptx::get_sreg_nclusterid_x()) body(tile(i));
  }

  // The same for a whole warp. Its lanes find 32 tiles at once, so that no division comes between two.
  template <class Body>
  SENNIT_DEVICE void for_each_tile_as_warp(Body body) const {
    const uint32_t tiles = static_cast<uint32_t>(a_.token_tiles) * a_.weight_tiles;
    const uint32_t stride = cuda::ptx::get_sreg_nclusterid_x();
    Tile own{};
    for (uint32_t i = first_index(), lane = 0; i < tiles; i += stride, lane = (lane + 1) % kLanes) {
      if (lane == 0) own = tile(min(i + gpu::lane() * stride, tiles - 1));
      body(Tile{gpu::from_lane(own.token, lane), gpu::from_lane(own.weight, lane)});
    }
  }

  SENNIT_DEVICE Tile first_tile() const { return tile(first_index()); }

 private:
  SENNIT_DEVICE static uint32_t first_index() { return cuda::ptx::get_sreg_clusterid_x(); }

  SENNIT_DEVICE Tile tile(uint32_t index) const {
    const uint32_t band_tiles = static_cast<uint32_t>(a_.band) * a_.weight_tiles;
    const uint32_t first = index / band_tiles * a_.band;
    const uint32_t height = min(a_.band, a_.token_tiles - first);
    const uint32_t token = first + index % band_tiles % height;
    const uint32_t weight = index % band_tiles / height;
    return {(kShare == Share::kWeights ? 2 * token + rank : token) * kTokens,
            (kShare == Share::kTokens ? 2 * weight + rank : weight) * kWeights};
  }

  const Arguments& a_;

 public:
  uint32_t rank;
  int first_step;
  int end_step;
};

SENNIT_DEVICE void init_barriers(const Arguments& a, Shared& shared) {
  const int lane = gpu::lane();
  if (lane < kStages) {
    gpu::barrier_init(shared.full[lane], a.call.recipe == Recipe::kBlock ? 2 : 1);
    gpu::barrier_init(shared.empty[lane], kConsumerWarps * (kPaired ? 2 : 1));
  }
  if (lane < 2) {
    gpu::barrier_init(shared.terms_full[lane], kLanes);
    gpu::barrier_init(shared.terms_empty[lane], kConsumerWarps * kLanes);
  }
  gpu::publish_barriers();
}

// Runs fill(step, stage) for each of these steps, as the consumers free the stage.
template <class Fill>
SENNIT_DEVICE void feed_stages(int first, int end, gpu::RingCursor<kStages>& ring, Shared& shared,
                               Fill fill) {
  SENNIT_NO_UNROLL
  for (int step = first; step < end; ++step, ring.advance()) {
    gpu::barrier_wait(shared.empty[ring.index], ring.parity ^ 1);
    fill(step, ring.index);
  }
}

// One thread.
SENNIT_DEVICE void load_operands(const Arguments& a, const Work& work, Shared& shared) {
  // Before the wait the weights may only be prefetched: the previous kernel may be writing them.
  gpu::prefetch_map(a.tokens);
  gpu::prefetch_map(a.weights);
  const int first_weight =
      work.first_tile().weight + (kShare == Share::kWeights ? work.rank * kWeights / 2 : 0);
  SENNIT_NO_UNROLL
  for (int step = work.first_step; step < min(work.end_step, work.first_step + a.prefetched_steps); ++step) {
    gpu::prefetch_tile(a.weights, step * kDepth, first_weight);
  }
  gpu::pdl_sync();

  gpu::RingCursor<kStages> ring;
  work.for_each_tile([&](Tile tile) {
    feed_stages(work.first_step, work.end_step, ring, shared, [&](int step, uint32_t stage) {
      uint64_t& full = shared.full[stage];
      const auto load = [&](bool halved, auto& rows, const TensorMap& map, uint32_t first, bool once) {
        const uint32_t half = work.rank * (sizeof(rows) / kDepth / 2);
        if (halved) return gpu::load_tile_for_pair(rows[half], map, step * kDepth, first + half, full);
        if (once) return gpu::load_tile_once(rows, map, step * kDepth, first, full);
        gpu::load_tile(rows, map, step * kDepth, first, full);
      };
      gpu::barrier_expect(full, a.stage_bytes);
      load(kShare == Share::kWeights, shared.stages[stage].weights, a.weights, tile.weight,
           a.weights_read_once != 0);
      load(kShare == Share::kTokens, shared.stages[stage].tokens, a.tokens, tile.token, false);
    });
  });
}

// One warp. The weights' scales come a step to a lane. The tokens' come by TMA where their layout
// allows, and else, more slowly, a word at a time. Indices past the end repeat the last.
SENNIT_DEVICE void load_block_scales(const Arguments& a, const Work& work, Shared& shared) {
  static_assert(kLanes + kStages <= kScaleRing);
  const ProductParams& p = a.call;
  const int lane = gpu::lane();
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
          gpu::barrier_expect_more(shared.full[stage], kTokens * sizeof(float));
          return gpu::load_tile(shared.token_scales[stage], a.token_scales, tile.token, step,
                                shared.full[stage]);
        }
        SENNIT_NO_UNROLL
        for (uint32_t i = lane; i < kTokens; i += kLanes) {
          gpu::copy_word_async(&shared.token_scales[stage][i],
                               p.scale_a.at(min(tile.token + i, p.m - 1U), step));
        }
        gpu::barrier_await_copies(shared.full[stage]);
      };
      // The first step's tokens start before the loads above are awaited, and its arrival publishes them.
      feed_stages(first, first + 1, ring, shared, [&](int step, uint32_t stage) {
        copy_tokens(step, stage);
        SENNIT_UNROLL
        for (int i = 0; i < kChunks; ++i)
          shared.chunk_scales[(steps_done + lane) % kScaleRing][i] = scales[i];
        __syncwarp();
        if (gpu::elect_one()) gpu::barrier_arrive(shared.full[stage]);
      });
      if (a.scales_by_tma != 0) {
        gpu::RingCursor<kStages> own = ring;
        if (gpu::elect_one()) {
          feed_stages(first + 1, end, own, shared, [&](int step, uint32_t stage) {
            gpu::barrier_expect(shared.full[stage], kTokens * sizeof(float));
            gpu::load_tile(shared.token_scales[stage], a.token_scales, tile.token, step, shared.full[stage]);
          });
        }
        __syncwarp();
        ring.advance(end - first - 1);
      } else {
        feed_stages(first + 1, end, ring, shared, [&](int step, uint32_t stage) {
          copy_tokens(step, stage);
          __syncwarp();
          if (gpu::elect_one()) gpu::barrier_arrive(shared.full[stage]);
        });
      }
      steps_done += end - first;
    }
  });
  gpu::commit_copies();
  gpu::wait_for_copies<0>();
}

// One warp.
SENNIT_DEVICE void load_terms(const ProductParams& p, const Work& work, Shared& shared) {
  gpu::RingCursor<2> ring;
  work.for_each_tile([&](Tile tile) {
    Terms& terms = shared.terms[ring.index];
    gpu::barrier_wait(shared.terms_empty[ring.index], ring.parity ^ 1);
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
    gpu::barrier_arrive(shared.terms_full[ring.index]);
    ring.advance();
  });
}

}  // namespace sennit::gemm::sm90
