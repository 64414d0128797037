// The swapped GEMM's shared memory, and a block's way through its steps.
#pragma once

#include "gpu/pipeline.cuh"
#include "ops/gemm/sm90/swapped/params.h"
#include "ops/gemm/sm90/tile.cuh"

namespace sennit::gemm::sm90::swapped {

// Each object is built for one tiling.
inline constexpr Tiling kTiling{SENNIT_TOKENS, SENNIT_GROUPS, SENNIT_STAGES, SENNIT_SCALE_WARPS,
                                SENNIT_COLUMN_SCALES};
inline constexpr int kTokens = kTiling.tokens;
inline constexpr int kGroups = kTiling.groups;
inline constexpr int kStages = kTiling.stages;
inline constexpr bool kColumnScales = kTiling.column_scales;
inline constexpr int kConsumerWarps = kTiling.consumer_warps();

// A fragment is a warp's 16 weights by 8 tokens.
inline constexpr int kFragments = kTokens / 8 / (kConsumerWarps / 4);  // of each warp

// Tokens of 16 bits are cast in place, eight at a time, so their FP8 bytes keep this distance.
inline constexpr int kUncastOctetBytes = 8 * kDepth * 2;

using Terms = TileTerms<kTokens, kWeights>;

struct Stage {
  uint8_t weights[kWeights][kDepth];
  uint8_t tokens[kTiling.token_bytes()];
};

struct alignas(1024) Shared {
  Stage stages[kStages];
  float4 inbox[kTiling.senders()][kFragments][kLanes];
  // Each token's scale times that of the tile's first 32 weights, and from kTokens on times that of the
  // others. But where each weight has a scale, the tokens' come alone, and then the weights'.
  float factors[kStages][kGroups][kTiling.factors()];
  Terms terms;
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t uncast_full[kStages];
  uint64_t inbox_full;
};
static_assert(sizeof(Shared) <= kTiling.shared_bytes());

SENNIT_DEVICE gpu::Pipeline<kStages> pipeline(Shared& shared) { return {{shared.full}, shared.empty}; }

SENNIT_DEVICE bool casts(const Arguments& a) { return kTiling.casts() && a.casts != 0; }

// By one thread of each of the first two warps.
SENNIT_DEVICE void init_barriers(const Arguments& a, Shared& shared, int warp) {
  if (warp == 0) {
    pipeline(shared).init(1 + (1 << a.parts_log2), kConsumerWarps);
  } else {
    gpu::LoadPipeline<kStages>{shared.uncast_full}.init();
    gpu::barrier_init(shared.inbox_full, 1);
  }
  gpu::publish_barriers();
}

// Every token by every weight.
struct Tiles {
  const TiledProduct& p;

  SENNIT_DEVICE uint32_t count() const { return p.tiles.count; }

  SENNIT_DEVICE Tile at(uint32_t index) const {
    const Tile place = p.tiles.at(index);
    return {place.token * kTokens, place.weight * kWeights, place.batch};
  }
};

// A position among the steps of all this block's tiles.
class StepCursor {
 public:
  SENNIT_DEVICE StepCursor(const TiledProduct& p, const Split& split)
      : p_(p), split_(split), index_(gpu::cluster_index()), step_(split.first_step) {
    find_tile();
  }

  SENNIT_DEVICE bool is_done() const { return index_ >= p_.tiles.count; }
  SENNIT_DEVICE Tile tile() const { return tile_; }
  SENNIT_DEVICE int k() const { return step_ * kDepth; }
  SENNIT_DEVICE gpu::Coordinates weights() const { return gpu::Coordinates(k(), tile_.weight, tile_.batch); }

  // Whether at most so many steps are left, or the last tile has started if that is later.
  SENNIT_DEVICE bool is_within(int steps) const {
    return split_.end_step - step_ <= steps && index_ + gpu::cluster_count() >= p_.tiles.count;
  }

  // Returns whether it is still in the same tile.
  SENNIT_DEVICE bool advance(int steps) {
    step_ += steps;
    if (step_ < split_.end_step) return true;
    do {
      step_ -= split_.end_step - split_.first_step;
      index_ += gpu::cluster_count();
    } while (step_ >= split_.end_step);
    if (!is_done()) find_tile();
    return false;
  }

 private:
  SENNIT_DEVICE void find_tile() { tile_ = Tiles{p_}.at(index_); }

  const TiledProduct& p_;
  const Split& split_;
  uint32_t index_;
  int step_;
  Tile tile_;
};

}  // namespace sennit::gemm::sm90::swapped
