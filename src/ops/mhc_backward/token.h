// From one token's sums to its factors. Every back end runs this between its two passes.
#pragma once

#include "ops/mhc_backward/params.h"
#include "ops/mhc_backward/sinkhorn.h"

namespace sennit::mhc::backward {

// Set `sums`, call recompute_mixes, set the sums of u, and call differentiate.
template <int kN>
struct Token {
  Sums<kN> sums;  // its `upstream` is read only with a grad_y, and its `gram` not at all
  // Read only with a grad_y and a norm_weight.
  float collapsed_squares;   // u . u
  float collapsed_dots[kN];  // u . R[j]

  Factors<kN> factors;
  Shares<kN> shares;  // `base` holds m until it holds m's gradient
  Divisors<kN> divisors;

  // Sets factors.weights.
  SENNIT_INLINE void recompute_mixes(const mhc::Params& p, int64_t token) {
    const int n = p.streams;
    const float inverse = projection_factor(p, sums.squares);
    for (int o = 0; o < p.outputs; ++o) {
      shares.base[o] = logit(sums.products[o], inverse, p.scale[scale_index(o, n)], p.base[o]);
    }
    for (int j = 0; j < n; ++j) {
      factors.weights[j] =
          p.pre_mix != nullptr ? p.pre_mix[token * n + j] : sigmoid(shares.base[j]) + p.pre_eps;
    }
    for (int j = n; j < kN; ++j) factors.weights[j] = 0;
  }

  // Completes `factors` and `shares`, and stores the gradient of the pre_mix argument.
  template <int kMost = kN>
  SENNIT_INLINE void differentiate(const Gradients& g, int64_t token) {
    const mhc::Params& p = g.call;
    const int n = p.streams;
    differentiate_norm(g);
    for (int j = 0; j < n; ++j) {
      const int64_t at = token * n + j;
      float weight = g.y != nullptr ? factors.upstream * sums.upstream[j] : 0;
      if (g.y != nullptr && p.norm_weight != nullptr) weight += factors.collapsed * collapsed_dots[j];
      if (g.pre_mix != nullptr) g.pre_mix[at] = weight;
      const float pre =
          (p.pre_mix == nullptr ? weight : 0) + (g.new_pre_mix != nullptr ? g.new_pre_mix[at] : 0);
      shares.base[j] = pre * sigmoid_slope(shares.base[j]);
      if (g.new_post_mix == nullptr) continue;
      shares.base[n + j] = g.new_post_mix[at] * p.post_scale * sigmoid_slope(shares.base[n + j]);
    }
    for (int o = n; o < p.outputs; ++o) {
      if ((o < 2 * n ? g.new_post_mix : g.new_comb_mix) == nullptr) shares.base[o] = 0;
    }
    if (g.new_comb_mix != nullptr) {
      differentiate_comb_mix<kMost>(p, g.new_comb_mix + token * n * n, divisors, shares.base + 2 * n);
    }
    differentiate_logits(p);
  }

 private:
  // Not s (1 - s), which loses every digit as s nears 1.
  SENNIT_INLINE static float sigmoid_slope(float value) { return sigmoid(value) * sigmoid(-value); }

  SENNIT_INLINE void differentiate_norm(const Gradients& g) {
    const mhc::Params& p = g.call;
    factors.upstream = g.y != nullptr ? 1 : 0;
    factors.collapsed = 0;
    if (g.y == nullptr || p.norm_weight == nullptr) return;
    float dot = 0;  // g . u
    for (int j = 0; j < p.streams; ++j) dot = multiply_add(factors.weights[j], sums.upstream[j], dot);
    const float inverse = inverse_rms(collapsed_squares, p.hidden, p.norm_eps);
    factors.upstream = inverse * p.norm_scale;
    factors.collapsed =
        -dot * inverse * reciprocal(static_cast<float>(p.hidden)) * inverse * factors.upstream;
  }

  SENNIT_INLINE void differentiate_logits(const mhc::Params& p) {
    const int n = p.streams;
    const float inverse = projection_factor(p, sums.squares);
    float dot = 0;  // of m less base, with its gradient
    int o = 0;
    for (int group = 0; o < p.outputs; ++group) {
      const float scale = p.scale[group];
      float share = 0;
      for (const int end = group < 2 ? o + n : p.outputs; o < end; ++o) {
        share = multiply_add(shares.base[o], sums.products[o] * inverse, share);
        factors.products[o] = shares.base[o] * scale * inverse;
      }
      shares.scale[group] = share;
      dot = multiply_add(share, scale, dot);
    }
    for (; o < kOutputsOf<kN>; ++o) factors.products[o] = 0;
    factors.rows = -dot * inverse * reciprocal(static_cast<float>(n * p.hidden)) * inverse_root(p);
  }

  // Of step 2's square root, without an eps that is added to it. Where that is 0 so are the products, and
  // the rows get no gradient through it.
  [[nodiscard]] SENNIT_INLINE float inverse_root(const mhc::Params& p) const {
    const bool outside = p.eps_outside_sqrt != 0;
    const float inverse = inverse_rms(sums.squares, p.streams * p.hidden, outside ? 0 : p.rms_eps);
    return outside && inverse == __builtin_inff() ? 0 : inverse;
  }
};

}  // namespace sennit::mhc::backward
