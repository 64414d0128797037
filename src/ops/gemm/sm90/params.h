// The tilings of the Hopper GEMM, and its launch arguments. gemm.cuh explains the scheme.
//
// `tokens` are the rows of a and `weights` the columns of b. `rows` and `columns` are the two sides of a
// wgmma: normally tokens and weights, and swapped for few tokens, because its rows come in 64s.
#pragma once

#include "core/tensor_map.h"
#include "ops/gemm/params.h"

namespace sennit::gemm::sm90 {

inline constexpr int kDepth = kScaleBlock;  // of K in one stage
inline constexpr int kMaxSplits = 8;        // the largest cluster that every Hopper runs
inline constexpr int kScaleRing = 48;       // the steps whose weight scales are kept

// What the blocks of a cluster have in common.
enum class Share : int32_t {
  kTile,     // one tile, and each takes a part of K
  kTokens,   // two blocks each load half of the tokens for both
  kWeights,  // likewise the weights
};

struct Tiling {
  int tokens;
  int weights;
  int stages;
  int slots;  // for each warp's output on its way out
  Share share;

  [[nodiscard]] SENNIT_INLINE constexpr bool swapped() const { return tokens <= 64 && weights <= 64; }
  [[nodiscard]] SENNIT_INLINE constexpr int rows() const { return swapped() ? weights : tokens; }
  [[nodiscard]] SENNIT_INLINE constexpr int columns() const { return swapped() ? tokens : weights; }
  [[nodiscard]] SENNIT_INLINE constexpr int consumers() const { return rows() > 64 ? 2 : 1; }  // warpgroups
  [[nodiscard]] SENNIT_INLINE constexpr int threads() const { return (consumers() + 1) * 128; }

  // The weights that share a block scale wherever the tile starts.
  [[nodiscard]] SENNIT_INLINE constexpr int chunk() const { return weights & -weights; }
  [[nodiscard]] SENNIT_INLINE constexpr int chunk_pitch() const {
    return weights == chunk() ? 1 : round_up(weights / chunk(), 4);
  }

  // The weights in one TMA store. 64 of them are swizzled.
  [[nodiscard]] SENNIT_INLINE constexpr int piece() const { return weights % 64 == 0 ? 64 : weights; }
  [[nodiscard]] SENNIT_INLINE constexpr int slot_bytes() const { return 16 * piece() * 2; }

  // The kernel asserts that its layout fits in this.
  [[nodiscard]] SENNIT_INLINE constexpr int shared_bytes() const {
    const int stage = (tokens + weights) * kDepth + round_up(tokens, 32) * 4 + 16;
    const int terms = (tokens + 2 * weights) * 4 + 16;
    return round_up(
        stages * stage + consumers() * 4 * slots * slot_bytes() + kScaleRing * chunk_pitch() * 4 + 2 * terms,
        1024);
  }

  // An SM has 228 KB, of which each block loses one.
  [[nodiscard]] SENNIT_INLINE constexpr int blocks_per_sm() const {
    return shared_bytes() <= 113 * 1024 && tokens * weights <= 4096 ? 2 : 1;
  }
};

struct Arguments {
  TensorMap tokens;
  TensorMap weights;
  TensorMap token_scales;  // if scales_by_tma
  TensorMap out;           // if store_by_tma
  ProductParams call;
  int32_t token_tiles;  // a pair of blocks counts as one tile
  int32_t weight_tiles;
  int32_t band;  // the token tiles that run side by side, so that a wave's operands fit in L2
  int32_t splits;
  int32_t stage_bytes;       // a tile is cut short where there are fewer tokens
  int32_t prefetched_steps;  // of the weights, while the previous kernel drains
  int32_t weights_read_once;
  int32_t scales_by_tma;
  int32_t store_by_tma;
};

}  // namespace sennit::gemm::sm90
