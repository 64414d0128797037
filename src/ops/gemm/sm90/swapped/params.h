// The tilings of the swapped GEMM, and its launch arguments. gemm.cu explains the scheme.
#pragma once

#include "ops/gemm/sm90/params.h"

namespace sennit::gemm::sm90::swapped {

inline constexpr int kWeights = 64;  // in a tile: the rows of one wgmma

struct Tiling {
  int tokens;
  int groups;  // in a step
  int stages;
  int scale_warps;
  bool column_scales = false;  // each weight has its own block scales, as in MXFP8

  // Two warpgroups share the most work there is for a step, by halves of the tokens.
  [[nodiscard]] SENNIT_INLINE constexpr int consumer_warps() const { return tokens * groups > 128 ? 8 : 4; }
  [[nodiscard]] SENNIT_INLINE constexpr int threads() const {
    return (consumer_warps() + 2 + scale_warps) * 32;
  }

  // Whether a stage has room for tokens of 16 bits.
  [[nodiscard]] SENNIT_INLINE constexpr bool casts() const { return tokens <= 32; }
  [[nodiscard]] SENNIT_INLINE constexpr int token_bytes() const {
    return tokens * kDepth * (casts() ? 2 : 1);
  }

  // The factors of one group: the tokens', and with four groups room for a second set or for the weights'.
  // The padding spreads the groups over the banks.
  [[nodiscard]] SENNIT_INLINE constexpr int factors() const {
    return groups == 1 ? tokens : tokens + kWeights + 8;
  }

  // The most warps whose sums one block receives, from all of its cluster.
  [[nodiscard]] SENNIT_INLINE constexpr int senders() const { return consumer_warps() == 4 ? 8 : 14; }

  // The kernel asserts that its layout fits in this.
  [[nodiscard]] SENNIT_INLINE constexpr int shared_bytes() const {
    const int stage = kWeights * kDepth + token_bytes() + groups * factors() * 4 + 24;
    const int inbox = senders() * tokens * kWeights * 4 / consumer_warps();
    return round_up(stages * stage + inbox + (tokens + 2 * kWeights) * 4 + 16, 1024);
  }

  // An SM has 228 KB, of which each block loses one.
  [[nodiscard]] SENNIT_INLINE constexpr int blocks_per_sm() const {
    return shared_bytes() <= 113 * 1024 ? 2 : 1;
  }
};

// How the weights are brought into L2 ahead of the loads.
struct Prefetch {
  int32_t most_steps;  // ahead
  int32_t pace;        // the cycles between two steps
};

struct Arguments {
  TokenMaps tokens;  // of 16 bits if `casts`
  TensorMap weights;
  TiledProduct product;
  Prefetch prefetch;
  int32_t casts;
  int32_t parts_log2;    // of the scale warps that share the cast of a step
  int32_t turns;         // the steps that the scale warps work on at once
  Type uncast_type;      // bf16 or fp16
  int32_t power_of_two;  // whether the cast's scales are
  int32_t last_steps;    // that are left when the next kernel may start
};

}  // namespace sennit::gemm::sm90::swapped
