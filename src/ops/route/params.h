// A checked routing, as every back end receives it, and the arithmetic that they share.
#pragma once

#include "ops/common/ids.h"

namespace sennit::route {

// As <sennit/moe.h> has them, which a kernel cannot include.
inline constexpr int kMostExperts = 1024;
inline constexpr int kMostTopK = 32;
enum class Scoring : int32_t { kSqrtSoftplus, kSigmoid, kSoftmax };

inline constexpr int kThreads = 256;
inline constexpr int kPaddingId = -1;

struct RouteParams {
  const void* logits;      // [tokens, experts]
  const void* bias;        // optional
  Ids given;               // optional: [tokens, top_k], as the outputs are
  const uint8_t* padding;  // optional: [tokens]
  Ids ids;
  float* shares;
  int32_t tokens;
  int32_t experts;
  int32_t top_k;
  Type logit_type;
  Type bias_type;
  Scoring scoring;
  int32_t normalize;
  float scaling;
};

// What a token's softmax needs of all its logits.
struct Softmax {
  float largest;
  float sum;
};

// The quotient undoes the rounding of 1 + small, as log1p would, for which AMD has no instruction.
SENNIT_INLINE float softplus(float value) {
  const float small = __builtin_expf(-__builtin_fabsf(value));
  const float sum = 1 + small;
  return (value > 0 ? value : 0) + (sum == 1 ? small : __builtin_logf(sum) * (small / (sum - 1)));
}

SENNIT_INLINE float score_of(Scoring scoring, float logit, Softmax softmax) {
  if (scoring == Scoring::kSqrtSoftplus) return __builtin_sqrtf(softplus(logit));
  if (scoring == Scoring::kSigmoid) return 1 / (1 + __builtin_expf(-logit));
  return __builtin_expf(logit - softmax.largest) / softmax.sum;
}

// The bias has no part in a share, but for a NaN, which would else take every token unnoticed.
SENNIT_INLINE float unless_nan(float score, float bias) { return bias != bias ? bias : score; }

// Keys sort as the biased scores do, with NaN last. Each is above kNoKey.
inline constexpr uint32_t kNoKey = 0;

SENNIT_INLINE uint32_t key_of(float biased) {
  if (biased != biased) return UINT32_MAX;
  const auto bits = bits_as<uint32_t>(biased);
  return biased < 0 ? ~bits : bits | 0x80000000U;
}

// `sum` is that of the token's chosen scores. The models' own code adds the same small number.
SENNIT_INLINE float share_of(const RouteParams& p, float score, float sum) {
  return (p.normalize != 0 ? score / (sum + 1e-20F) : score) * p.scaling;
}

}  // namespace sennit::route
