// Steps 2 to 4 for one token, once its sums are known. Every back end ends with these.
#pragma once

#include "ops/mhc/params.h"

#if defined(__CUDA_ARCH__) || defined(__AMDGCN__)
#define SENNIT_MIXES_ON_GPU
#include "gpu/numbers.cuh"
#endif

namespace sennit::mhc {

// Within 1 ulp on a GPU, where Sinkhorn's chain of divisions is most of a small call's latency.
SENNIT_INLINE float reciprocal(float value) {
#ifdef SENNIT_MIXES_ON_GPU
  return gpu::reciprocal(value);
#else
  return 1.0F / value;
#endif
}

// Fused on a GPU. A plain CPU may have no instruction for that.
SENNIT_INLINE float multiply_add(float a, float b, float c) {
#ifdef SENNIT_MIXES_ON_GPU
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

SENNIT_INLINE float inverse_rms(float squares, int32_t count, float eps) {
#ifdef SENNIT_MIXES_ON_GPU
  return rsqrtf(__builtin_fmaf(squares, reciprocal(static_cast<float>(count)), eps));
#else
  return 1.0F / __builtin_sqrtf(squares / static_cast<float>(count) + eps);
#endif
}

// What step 2 multiplies the products by. `squares` is the sum of flat(R)^2.
SENNIT_INLINE float projection_factor(const Params& p, float squares) {
  const bool outside = p.eps_outside_sqrt != 0;
  const float inverse = inverse_rms(squares, p.streams * p.hidden, outside ? 0 : p.rms_eps);
  return outside ? reciprocal(reciprocal(inverse) + p.rms_eps) : inverse;
}

SENNIT_INLINE float sigmoid(float value) { return reciprocal(1.0F + __builtin_expf(-value)); }

// Which of the three scales applies to an entry of m.
SENNIT_INLINE int scale_index(int output, int streams) { return output < 2 * streams ? output / streams : 2; }

// One entry of m, from its product with flat(R).
SENNIT_INLINE float logit(float product, float inverse, float scale, float base) {
  return multiply_add(product * inverse, scale, base);
}

// Dividing the rows of m / (rows columns^T) by their sums plus eps only changes `rows`, and likewise
// for columns. `other` is the reciprocals of the divisors that stay.
template <int kN, bool kColumns>
SENNIT_INLINE void rescale(const float (&m)[kN][kN], float eps, const float (&other)[kN],
                           float (&divisors)[kN], float (&factors)[kN]) {
  SENNIT_UNROLL
  for (int i = 0; i < kN; ++i) {
    divisors[i] *= eps;
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j)
      divisors[i] = multiply_add(kColumns ? m[j][i] : m[i][j], other[j], divisors[i]);
    factors[i] = reciprocal(divisors[i]);
  }
}

// Step 4 after the softmax: `m` holds the softmax plus eps. The divisors are applied to it only now
// and then, which saves a third of the arithmetic and is often enough that they cannot overflow.
template <int kN>
SENNIT_INLINE void sinkhorn(float (&m)[kN][kN], float eps, int iterations) {
  constexpr int kRun = 20;
  SENNIT_NO_UNROLL
  for (int first = 0; first < iterations; first += kRun) {
    float rows[kN], columns[kN], row_factors[kN],
        column_factors[kN];  // NOLINT(readability-isolate-declaration)
    SENNIT_UNROLL
    for (int i = 0; i < kN; ++i) rows[i] = columns[i] = row_factors[i] = column_factors[i] = 1;
    if (first == 0) rescale<kN, true>(m, eps, row_factors, columns, column_factors);
    const int end = iterations < first + kRun ? iterations : first + kRun;
    SENNIT_NO_UNROLL
    for (int i = first == 0 ? 1 : first; i < end; ++i) {
      rescale<kN, false>(m, eps, column_factors, rows, row_factors);
      rescale<kN, true>(m, eps, row_factors, columns, column_factors);
    }
    SENNIT_UNROLL
    for (int i = 0; i < kN * kN; ++i)
      m[i / kN][i % kN] = m[i / kN][i % kN] * row_factors[i / kN] * column_factors[i % kN];
  }
}

// The start of step 4, in place, for one row of n logits.
SENNIT_INLINE void softmax_plus(float eps, int n, float* row) {
  float largest = row[0];
  SENNIT_NO_UNROLL
  for (int j = 1; j < n; ++j) largest = __builtin_fmaxf(largest, row[j]);
  float sum = 0;
  SENNIT_NO_UNROLL
  for (int j = 0; j < n; ++j) sum += row[j] = __builtin_expf(row[j] - largest);
  const float factor = reciprocal(sum);
  SENNIT_NO_UNROLL
  for (int j = 0; j < n; ++j) row[j] = multiply_add(row[j], factor, eps);
}

// The rest of step 4, in registers, for the call's own number of streams.
template <int kN = kMaxStreams>
SENNIT_INLINE void run_sinkhorn(const Params& p, const float* shares, float* comb_mix) {
  if constexpr (kN > 1) {
    if (p.streams < kN) return run_sinkhorn<kN - 1>(p, shares, comb_mix);
  }
  float m[kN][kN];
  SENNIT_UNROLL
  for (int i = 0; i < kN * kN; ++i) m[i / kN][i % kN] = shares[i];
  sinkhorn(m, p.sinkhorn_eps, p.sinkhorn_iters);
  SENNIT_UNROLL
  for (int i = 0; i < kN * kN; ++i) comb_mix[i] = m[i / kN][i % kN];
}

// Stores the token's new mixes, and puts the collapse's weights in `weights`. `products` holds
// fn . flat(R) and is overwritten; `squares` is the sum of flat(R)^2.
SENNIT_INLINE void finish_mixes(const Params& p, int64_t token, float* products, float squares,
                                float* weights) {
  const int n = p.streams;
  const float inverse = projection_factor(p, squares);
  for (int o = 0; o < p.outputs; ++o)
    products[o] = logit(products[o], inverse, p.scale[scale_index(o, n)], p.base[o]);
  for (int j = 0; j < n; ++j) {
    const float pre = sigmoid(products[j]) + p.pre_eps;
    if (p.new_pre_mix != nullptr) p.new_pre_mix[token * n + j] = pre;
    weights[j] = p.pre_mix != nullptr ? p.pre_mix[token * n + j] : pre;
  }
  if (p.new_comb_mix == nullptr) return;
  for (int j = 0; j < n; ++j) p.new_post_mix[token * n + j] = sigmoid(products[n + j]) * p.post_scale;
  SENNIT_NO_UNROLL
  for (int i = 0; i < n; ++i) softmax_plus(p.sinkhorn_eps, n, products + (2 + i) * n);
  run_sinkhorn(p, products + 2 * n, p.new_comb_mix + token * n * n);
}

}  // namespace sennit::mhc
