// The routing for any GPU. A warp has one token, and lane l the keys of experts l, l + kLanes and so on. It
// picks one expert at a time, and lane i keeps the i-th. No warp waits for another.
#include "gpu/memory.cuh"
#include "ops/route/params.h"

namespace sennit::route {

using gpu::kLanes;

class Token {
 public:
  SENNIT_DEVICE Token(const RouteParams& p, int64_t index) : p_(p), first_(index * p.experts) {
    if (p.scoring != Scoring::kSoftmax) return;
    for (int i = gpu::lane(); i < p.experts; i += kLanes)
      softmax_.largest = fmaxf(softmax_.largest, logit(i));
    softmax_.largest = gpu::lanes_max(softmax_.largest);
    for (int i = gpu::lane(); i < p.experts; i += kLanes)
      softmax_.sum += __builtin_expf(logit(i) - softmax_.largest);
    softmax_.sum = gpu::lanes_sum(softmax_.sum);
  }

  SENNIT_DEVICE float score(int expert) const {
    return unless_nan(score_of(p_.scoring, logit(expert), softmax_), bias(expert));
  }

  // Each lane uses only its own keys.
  SENNIT_DEVICE int choose(uint32_t (&keys)[kMostExperts]) const {
    SENNIT_UNROLL_BY(4)
    for (int i = gpu::lane(); i < p_.experts; i += kLanes) keys[i] = key_of(score(i) + bias(i));
    int kept = -1;
    for (int place = 0; place < p_.top_k; ++place) {
      uint32_t own_key = kNoKey;
      uint32_t own = 0;
      for (int i = gpu::lane(); i < p_.experts; i += kLanes) {
        if (keys[i] > own_key) own_key = keys[i], own = i;
      }
      const bool is_best = own_key == gpu::lanes_max_bits(own_key);
      const uint32_t lowest = ~gpu::lanes_max_bits(is_best ? ~own : 0);
      if (is_best && own == lowest) keys[own] = kNoKey;
      if (gpu::lane() == place) kept = static_cast<int>(lowest);
    }
    return kept;
  }

 private:
  SENNIT_DEVICE float bias(int expert) const {
    return p_.bias != nullptr ? gpu::read_wide(p_.bias, p_.bias_type, expert) : 0;
  }

  SENNIT_DEVICE float logit(int expert) const {
    return gpu::read_wide(p_.logits, p_.logit_type, first_ + expert);
  }

  const RouteParams& p_;
  int64_t first_;
  Softmax softmax_{-__builtin_huge_valf(), 0};
};

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_route(const __grid_constant__ RouteParams given) {
  static_assert(kMostTopK <= kLanes && kBlockTokens * kLanes <= kThreads);
  __shared__ uint32_t keys[kBlockTokens][kMostExperts];
  const RouteParams& p = gpu::in_place(given);
  const int warp = gpu::warp();
  const int64_t index = int64_t{blockIdx.x} * kBlockTokens + warp;
  if (warp >= kBlockTokens || index >= p.tokens) return;

  const Token token(p, index);
  const int64_t place = index * p.top_k + gpu::lane();
  const bool has_place = gpu::lane() < p.top_k;
  const int64_t id = p.given.data == nullptr ? token.choose(keys[warp]) : has_place ? p.given.at(place) : -1;
  const float score = id >= 0 && id < p.experts ? token.score(static_cast<int>(id)) : 0;
  const float sum = gpu::lanes_sum(score);
  if (!has_place) return;
  p.ids.set(place, id);
  p.shares[place] = share_of(p, score, sum);
}

}  // namespace sennit::route
