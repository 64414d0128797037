// The large GEMM's shared memory, and its two pipelines: of operands, and of each tile's terms.
#pragma once

#include "gpu/pipeline.cuh"
#include "gpu/sync.cuh"
#include "ops/gemm/sm90/large/params.h"
#include "ops/gemm/sm90/tile.cuh"

namespace sennit::gemm::sm90::large {

// Each object is built for one tiling.
inline constexpr Tiling kTiling{SENNIT_TOKENS, SENNIT_WEIGHTS,
                                SENNIT_STAGES, static_cast<Share>(SENNIT_SHARE),
                                SENNIT_GROUPS, SENNIT_COLUMN_SCALES};
inline constexpr bool kColumnScales = kTiling.column_scales;
inline constexpr int kTokens = kTiling.tokens;
inline constexpr int kWeights = kTiling.weights;
inline constexpr int kStages = kTiling.stages;
inline constexpr Share kShare = kTiling.share;
inline constexpr int kGroups = kTiling.groups;
inline constexpr bool kPaired = kShare != Share::kTile;
inline constexpr int kConsumerWarps = kTiling.consumers() * 4;

inline constexpr int kLoadedTokens = kTokens / (kShare == Share::kTokens ? 2 : 1);  // by one block
inline constexpr int kTokenScaleWarps = 2;

inline constexpr int kChunk = kTiling.chunk();
inline constexpr int kChunks = kWeights / kChunk;
inline constexpr int kScaleRing = kTiling.scale_ring();
inline constexpr int kPiece = kTiling.piece();

using Terms = TileTerms<kTokens, kWeights>;

struct Stage {
  uint8_t tokens[kTokens][kDepth];
  uint8_t weights[kWeights][kDepth];
};

struct alignas(1024) Shared {
  Stage stages[kStages];
  uint8_t slots[kConsumerWarps][kTiling.slots()][kTiling.slot_bytes()];
  float token_scales[kStages][kTokens][kGroups];
  alignas(16) float chunk_scales[kScaleRing][kGroups][kTiling.chunk_pitch()];
  Terms terms[2];
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t terms_full[2];
  uint64_t terms_empty[2];
};
static_assert(sizeof(Shared) <= kTiling.shared_bytes() && kTiling.shared_bytes() <= 227 * 1024);

SENNIT_DEVICE gpu::Pipeline<kStages> operand_pipeline(Shared& shared) {
  return {{shared.full}, shared.empty};
}
SENNIT_DEVICE gpu::Pipeline<2> terms_pipeline(Shared& shared) {
  return {{shared.terms_full}, shared.terms_empty};
}

SENNIT_DEVICE bool warps_load_token_scales(const Arguments& a) {
  return a.scales != TokenScales::kNone && a.scales != TokenScales::kTma;
}

// By one thread.
SENNIT_DEVICE void init_pipelines(const Arguments& a, Shared& shared) {
  const int producers = a.scales == TokenScales::kNone ? 1
                        : warps_load_token_scales(a)   ? 2 + kTokenScaleWarps
                                                       : 2;
  operand_pipeline(shared).init(producers, kConsumerWarps * (kPaired ? 2 : 1));
  terms_pipeline(shared).init(kLanes, kConsumerWarps * kLanes);
  gpu::publish_barriers();
}

}  // namespace sennit::gemm::sm90::large
