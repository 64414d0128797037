// From one token's sums to its factors. Every back end runs this between its two passes.
#pragma once

#include "ops/mhc_backward/params.h"
#include "ops/mhc_backward/sinkhorn.h"

namespace sennit::mhc::backward {

// What makes one entry of m from its product.
struct Affine {
  int output;
  float scale;
  float base;

  SENNIT_INLINE Affine(const mhc::Params& p, int o)
      : output(o),
        scale(p.scale[o < p.outputs ? scale_index(o, p.streams) : 0]),
        base(p.base[o < p.outputs ? o : 0]) {}
};

// Set `sums`, recompute the call's entries and at least kN, and set the sums of u. Then differentiate the
// gates and the comb mix, which may run side by side, and last the logits.
template <int kN>
struct Token {
  Sums<kN> sums;  // its `upstream` is read only with a grad_y, and its `gram` not at all
  // Read only with a grad_y and a norm_weight.
  float collapsed_squares;   // u . u
  float collapsed_dots[kN];  // u . R[j]

  Factors<kN> factors;
  Shares<kN> shares;  // `base` holds m until it holds m's gradient
  KeptDivisors<kN> divisors;

  // `factor` is the token's projection_factor. The first kN entries set factors.weights.
  SENNIT_INLINE void recompute_entry(const mhc::Params& p, int64_t token, float factor,
                                     const Affine& affine) {
    const int o = affine.output;
    const float entry = logit(sums.products[o], factor, affine.scale, affine.base);
    shares.base[o] = o < p.outputs ? entry : 0;
    if (o >= kN) return;
    factors.weights[o] = o >= p.streams         ? 0
                         : p.pre_mix != nullptr ? p.pre_mix[token * p.streams + o]
                                                : sigmoid(entry) + p.pre_eps;
  }

  // The norm and the two sigmoids. It stores the gradient of the pre_mix argument.
  SENNIT_INLINE void differentiate_gates(const Gradients& g, int64_t token) {
    const mhc::Params& p = g.call;
    const int n = p.streams;
    float given_pre[kN];
    float given_post[kN];
    load_row(g.new_pre_mix, token, n, given_pre);
    load_row(g.new_post_mix, token, n, given_post);
    differentiate_norm(g);
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) {
      if (j >= n) break;
      float weight = g.y != nullptr ? factors.upstream * sums.upstream[j] : 0;
      if (g.y != nullptr && p.norm_weight != nullptr) weight += factors.collapsed * collapsed_dots[j];
      if (g.pre_mix != nullptr) g.pre_mix[token * n + j] = weight;
      shares.base[j] = ((p.pre_mix == nullptr ? weight : 0) + given_pre[j]) * sigmoid_slope(shares.base[j]);
      float& post = shares.base[n + j];
      post = g.new_post_mix != nullptr ? given_post[j] * p.post_scale * sigmoid_slope(post) : 0;
    }
  }

  // For a call with at most kMost streams.
  template <int kMost = kN>
  SENNIT_INLINE void differentiate_comb(const Gradients& g, int64_t token) {
    const int n = g.call.streams;
    if (g.new_comb_mix == nullptr) {
      for (int o = 2 * n; o < g.call.outputs; ++o) shares.base[o] = 0;
    } else {
      differentiate_comb_mix<kMost>(g.call, g.new_comb_mix + token * n * n, divisors, shares.base + 2 * n);
    }
  }

  // Completes `factors` and `shares`.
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

 private:
  // Null stands for zeros.
  SENNIT_INLINE static void load_row(const float* rows, int64_t token, int n, float (&row)[kN]) {
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) row[j] = rows != nullptr && j < n ? rows[token * n + j] : 0;
  }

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

  // Of step 2's square root, without an eps that is added to it. Where that is 0 so are the products, and
  // the rows get no gradient through it.
  [[nodiscard]] SENNIT_INLINE float inverse_root(const mhc::Params& p) const {
    const bool outside = p.eps_outside_sqrt != 0;
    const float inverse = inverse_rms(sums.squares, p.streams * p.hidden, outside ? 0 : p.rms_eps);
    return outside && inverse == __builtin_inff() ? 0 : inverse;
  }
};

}  // namespace sennit::mhc::backward
