// A checked product of a router, as every back end receives it.
#pragma once

#include "core/host_device.h"

namespace sennit::logits {

inline constexpr int kMostHidden = 1 << 20;
inline constexpr int kMostExperts = 2048;  // so that the blocks of the most tokens can be counted in 31 bits
inline constexpr int kRun = 8;             // the values in one load, which divides H
inline constexpr int kThreads = 512;
inline constexpr int kMostLines = 16;  // of either operand in a block's tile

struct LogitsParams {
  const uint16_t* x;       // [tokens, hidden] bf16
  const uint16_t* weight;  // [experts, hidden] bf16
  float* out;              // [tokens, experts]
  int32_t tokens;
  int32_t hidden;
  int32_t experts;
};

struct Arguments {
  LogitsParams call;
  int32_t tile_tokens;
  int32_t tile_experts;
  int32_t tiles_across;
  int32_t fold;  // both sides of a tile fit 2^fold times into kMostLines
};

}  // namespace sennit::logits
