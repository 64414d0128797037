// A checked backward call, as every back end receives it, and what its stages hand to each other.
//
// With g = grad_y norm_weight, the gradient of row j of R is
//   grad_new_residual[j] + w[j] (upstream g + collapsed u) + sum_o products[o] fn[o, j] + rows R[j]
// where the names that mhc.h lacks are a token's Factors. They follow from a few sums over the token,
// so a back end makes two passes over the activations: one for the sums, and one for the gradients.
#pragma once

#include "ops/mhc/params.h"

namespace sennit::mhc::backward {

struct Gradients {
  mhc::Params call;  // of its outputs only new_residual is set, and it is read

  // Null stands for zeros.
  const void* new_residual;
  const float* new_pre_mix;
  const float* new_post_mix;
  const float* new_comb_mix;
  const void* y;

  // Null if not wanted.
  void* x;
  void* residual;
  float* post_mix;
  float* comb_mix;
  float* fn;
  float* scale;
  float* base;
  void* norm_weight;
  float* pre_mix;

  [[nodiscard]] SENNIT_INLINE bool wants_mixes() const { return post_mix != nullptr || comb_mix != nullptr; }
  [[nodiscard]] SENNIT_INLINE bool wants_rows() const {
    return x != nullptr || residual != nullptr || wants_mixes();
  }
  [[nodiscard]] SENNIT_INLINE bool wants_weights() const { return fn != nullptr || norm_weight != nullptr; }
};

// Code and records are sized for kN streams, which is this or kMaxStreams, and serve any fewer.
inline constexpr int kFewStreams = 4;

template <int kN>
inline constexpr int kOutputsOf = kN * (kN + 2);

// One token's sums over its columns, or a slice's share of them.
template <int kN>
struct alignas(16) Sums {
  float products[kOutputsOf<kN>];  // fn . flat(R)
  float squares;                   // flat(R) . flat(R)
  float upstream[kN];              // g . R[j]
  float gram[kN * (kN + 1) / 2];   // R[i] . R[j], at gram_index(i, j)
};

SENNIT_INLINE constexpr int gram_index(int i, int j) {
  return i < j ? j * (j + 1) / 2 + i : i * (i + 1) / 2 + j;
}

template <int kN>
struct alignas(16) Factors {
  float products[kOutputsOf<kN>];  // the gradient of Sums::products; zero past the call's outputs
  float weights[kN];               // w; zero past its streams
  float upstream;
  float collapsed;
  float rows;
};

// One token's share of the gradients of base and scale, or the sum of some tokens' shares.
template <int kN>
struct Shares {
  float base[kOutputsOf<kN>];
  float scale[3];
};

}  // namespace sennit::mhc::backward
