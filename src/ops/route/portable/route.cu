// The routing for any GPU. A block has one token. Its threads score the experts side by side, and then its
// first warp picks one at a time, of which lane i keeps the i-th.
#include "gpu/memory.cuh"
#include "gpu/pdl.cuh"
#include "ops/route/params.h"

namespace sennit::route {

using gpu::kLanes;

struct Shared {
  float scores[kMostExperts];
  uint32_t keys[kMostExperts];
};

// By each warp alike.
SENNIT_DEVICE Softmax softmax_of(const RouteParams& p, int64_t first) {
  Softmax softmax{-__builtin_huge_valf(), 0};
  const auto for_each_logit = [&](auto use) {
    SENNIT_UNROLL_BY(4)
    for (int i = gpu::lane(); i < p.experts; i += kLanes)
      use(gpu::read_wide(p.logits, p.logit_type, first + i));
  };
  for_each_logit([&](float logit) { softmax.largest = fmaxf(softmax.largest, logit); });
  softmax.largest = gpu::lanes_max(softmax.largest);
  for_each_logit([&](float logit) { softmax.sum += __builtin_expf(logit - softmax.largest); });
  softmax.sum = gpu::lanes_sum(softmax.sum);
  return softmax;
}

// An element's bits, which nothing waits for before they are widened.
SENNIT_DEVICE uint32_t load_bits(const void* array, Type type, int64_t i) {
  return type == Type::kFloat32 ? static_cast<const uint32_t*>(array)[i]
                                : static_cast<const uint16_t*>(array)[i];
}

SENNIT_DEVICE float widened(uint32_t bits, Type type) {
  return type == Type::kFloat32    ? __uint_as_float(bits)
         : type == Type::kBFloat16 ? gpu::low_bf16(bits)
                                   : gpu::low_fp16(bits);
}

SENNIT_DEVICE void score_experts(const RouteParams& p, int64_t first, Shared& shared) {
  const Softmax softmax = p.scoring == Scoring::kSoftmax ? softmax_of(p, first) : Softmax{};
  SENNIT_NO_UNROLL
  for (int expert = static_cast<int>(threadIdx.x); expert < p.experts; expert += kThreads) {
    const uint32_t logit = load_bits(p.logits, p.logit_type, first + expert);
    const float bias = widened(p.bias != nullptr ? load_bits(p.bias, p.bias_type, expert) : 0, p.bias_type);
    const float score = unless_nan(score_of(p.scoring, widened(logit, p.logit_type), softmax), bias);
    shared.scores[expert] = score;
    shared.keys[expert] = key_of(score + bias);
  }
}

// Of at most kExperts. Lane l has the keys of experts l, l + kLanes and so on.
template <int kExperts>
SENNIT_DEVICE int choose(const RouteParams& p, const Shared& shared) {
  constexpr int kEach = kExperts / kLanes;
  const int lane = gpu::lane();
  uint32_t keys[kEach];
  SENNIT_UNROLL
  for (int i = 0; i < kEach; ++i)
    keys[i] = i * kLanes + lane < p.experts ? shared.keys[i * kLanes + lane] : kNoKey;
  int kept = -1;
  SENNIT_NO_UNROLL
  for (int place = 0; place < p.top_k; ++place) {
    uint32_t own_key = kNoKey;
    SENNIT_UNROLL
    for (const uint32_t key : keys) own_key = max(own_key, key);
    const uint32_t best = gpu::lanes_max_bits(own_key);
    uint32_t own = 0;
    SENNIT_UNROLL
    for (int i = kEach - 1; i >= 0; --i) own = keys[i] == own_key ? i * kLanes + lane : own;
    const int lowest = static_cast<int>(~gpu::lanes_max_bits(own_key == best ? ~own : 0));
    SENNIT_UNROLL
    for (int i = 0; i < kEach; ++i) keys[i] = lowest - lane == i * kLanes ? kNoKey : keys[i];
    if (lane == place) kept = lowest;
  }
  return kept;
}

SENNIT_DEVICE int choose(const RouteParams& p, const Shared& shared) {
  if (p.experts <= kMostExperts / 4) return choose<kMostExperts / 4>(p, shared);
  if (p.experts <= kMostExperts / 2) return choose<kMostExperts / 2>(p, shared);
  return choose<kMostExperts>(p, shared);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_route(const __grid_constant__ RouteParams given) {
  static_assert(kMostTopK <= kLanes);
  __shared__ Shared shared;
  const RouteParams& p = gpu::in_place(given);
  const int64_t token = blockIdx.x;
  gpu::pdl_sync_if_supported();
  // Only the stores depend on it, so it travels with the logits.
  const uint32_t padding = p.padding != nullptr ? p.padding[token] : 0;
  score_experts(p, token * p.experts, shared);
  __syncthreads();
  if (gpu::warp() != 0) return;

  const int64_t place = token * p.top_k + gpu::lane();
  const bool has_place = gpu::lane() < p.top_k;
  const int64_t id = p.given.data == nullptr ? choose(p, shared) : has_place ? p.given.at(place) : -1;
  const float score = id >= 0 && id < p.experts ? shared.scores[id] : 0;
  const float sum = gpu::lanes_sum(score);
  if (!has_place) return;
  p.ids.set(place, padding != 0 ? kPaddingId : id);
  p.shares[place] = padding != 0 ? 0 : share_of(p, score, sum);
}

}  // namespace sennit::route
