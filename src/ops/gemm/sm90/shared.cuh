// The Hopper GEMM's shared memory, and its two pipelines: of operands, and of each tile's terms.
#pragma once

#include "gpu/pipeline.cuh"
#include "gpu/sync.cuh"
#include "ops/gemm/sm90/params.h"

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

SENNIT_DEVICE gpu::Pipeline<kStages> operand_pipeline(Shared& shared) {
  return {{shared.full}, shared.empty};
}
SENNIT_DEVICE gpu::Pipeline<2> terms_pipeline(Shared& shared) {
  return {{shared.terms_full}, shared.terms_empty};
}

// For a whole warp.
SENNIT_DEVICE void init_pipelines(const ProductParams& p, Shared& shared) {
  const int lane = gpu::lane();
  if (lane < kStages) {
    operand_pipeline(shared).init(lane, p.recipe == Recipe::kBlock ? 2 : 1,
                                  kConsumerWarps * (kPaired ? 2 : 1));
  }
  if (lane < 2) terms_pipeline(shared).init(lane, kLanes, kConsumerWarps * kLanes);
  gpu::publish_barriers();
}

}  // namespace sennit::gemm::sm90
