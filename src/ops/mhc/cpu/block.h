// What one thread does at a time: a block of tokens, and the memory that it needs for them.
// It also holds every ordinary header that kernel.h uses; core/simd.h says why.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>

#include "core/simd.h"
#include "ops/mhc/mixes.h"

namespace sennit::mhc::cpu {

inline constexpr int kBlockTokens = 16;    // share each load of fn
inline constexpr int kPanelColumns = 512;  // also the longest run of terms that is summed in fp32
inline constexpr int kPanelPitch = kPanelColumns + 16;  // so that rows do not compete for one set of L1
inline constexpr int kTileTokens = 4;
inline constexpr int kMostTileOutputs = 6;
inline constexpr int kMaxOutputs = round_up(kMaxStreams * (kMaxStreams + 2), kMostTileOutputs);

struct Scratch {
  explicit Scratch(int hidden, bool has_terms = false)
      : collapsed(new float[static_cast<size_t>(round_up(hidden, group_size(Quant::kGroups128)))]),
        summed(has_terms ? new std::byte[sizeof(float) * hidden] : nullptr) {}

  alignas(64) float panel[kBlockTokens][kPanelPitch];  // some columns of flat(R), padded with zeros
  double products[kBlockTokens][kMaxOutputs];
  double squares[kBlockTokens];
  std::unique_ptr<float[]> collapsed;   // one token's u, and then its y
  std::unique_ptr<std::byte[]> summed;  // one token's x, from its terms
};

// Each runs every step for `count` tokens from `first`, at most kBlockTokens of them.
void run_block_plain(const Params& p, int first, int count, Scratch& scratch);
void run_block_avx2(const Params& p, int first, int count, Scratch& scratch);
void run_block_avx512(const Params& p, int first, int count, Scratch& scratch);

}  // namespace sennit::mhc::cpu
