// The gradient of step 4. Rows and columns past the n-th hold zeros.
#pragma once

#include "ops/mhc/mixes.h"

namespace sennit::mhc::backward {

// An iteration is undone from its divisors, and those of this many are kept. Each earlier run of
// iterations is computed again from the start.
inline constexpr int kKeptIterations = 20;

// One for each row, or for each column.
template <int kN>
struct alignas(16) Divisors {
  float of[kN];
};

template <int kN>
struct KeptDivisors {
  Divisors<kN> rows[kKeptIterations];
  Divisors<kN> columns[kKeptIterations];
};

// From n by n floats. x + -0 is x, so the default adds no instruction.
template <int kN>
SENNIT_INLINE void load_square(const float* from, int n, float absent, float (&m)[kN][kN],
                               float plus = -0.0F) {
  SENNIT_UNROLL
  for (int k = 0; k < kN * kN; ++k)
    m[k / kN][k % kN] = k / kN < n && k % kN < n ? from[k / kN * n + k % kN] + plus : absent;
}

template <int kN>
SENNIT_INLINE void store_square(const float (&m)[kN][kN], int n, float* to) {
  SENNIT_UNROLL
  for (int k = 0; k < kN * kN; ++k) {
    if (k / kN < n && k % kN < n) to[k / kN * n + k % kN] = m[k / kN][k % kN];
  }
}

// Entry k of a row or of a column.
template <bool kColumns, int kN>
SENNIT_INLINE float& along(float (&m)[kN][kN], int line, int k) {
  return kColumns ? m[k][line] : m[line][k];
}

template <bool kColumns, int kN, int kRoom>
SENNIT_INLINE void divide(float (&m)[kN][kN], const float (&eps)[kN], Divisors<kRoom>& kept) {
  SENNIT_UNROLL
  for (int line = 0; line < kN; ++line) {
    float divisor = eps[line];
    SENNIT_UNROLL
    for (int k = 0; k < kN; ++k) divisor += along<kColumns>(m, line, k);
    kept.of[line] = divisor;
    const float factor = reciprocal(divisor);
    SENNIT_UNROLL
    for (int k = 0; k < kN; ++k) along<kColumns>(m, line, k) *= factor;
  }
}

// Takes `m` and its gradient back to before `divide`.
template <bool kColumns, int kN, int kRoom>
SENNIT_INLINE void undo_divide(float (&m)[kN][kN], float (&gradient)[kN][kN], const Divisors<kRoom>& kept) {
  SENNIT_UNROLL
  for (int line = 0; line < kN; ++line) {
    float dot = 0;
    SENNIT_UNROLL
    for (int k = 0; k < kN; ++k) {
      dot = multiply_add(along<kColumns>(gradient, line, k), along<kColumns>(m, line, k), dot);
    }
    const float factor = reciprocal(kept.of[line]);
    SENNIT_UNROLL
    for (int k = 0; k < kN; ++k) {
      along<kColumns>(gradient, line, k) = (along<kColumns>(gradient, line, k) - dot) * factor;
      along<kColumns>(m, line, k) *= kept.of[line];
    }
  }
}

template <int kN>
SENNIT_INLINE void softmax_rows(int n, float* logits) {
  float m[kN][kN];
  load_square(logits, n, -__builtin_inff(), m);
  SENNIT_UNROLL
  for (float (&row)[kN] : m) {
    float largest = row[0];
    SENNIT_UNROLL
    for (int j = 1; j < kN; ++j) largest = __builtin_fmaxf(largest, row[j]);
    float sum = 0;
    SENNIT_UNROLL
    for (float& entry : row) sum += entry = __builtin_expf(entry - largest);
    const float factor = reciprocal(sum);
    SENNIT_UNROLL
    for (float& entry : row) entry *= factor;
  }
  store_square(m, n, logits);
}

// Replaces the softmax by the gradient of its logits, given its own.
template <int kN>
SENNIT_INLINE void undo_softmax(const float (&gradient)[kN][kN], int n, float* softmax) {
  float m[kN][kN];
  load_square(softmax, n, 0, m);
  SENNIT_UNROLL
  for (int i = 0; i < kN; ++i) {
    float dot = 0;
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) dot = multiply_add(gradient[i][j], m[i][j], dot);
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) m[i][j] *= gradient[i][j] - dot;
  }
  store_square(m, n, softmax);
}

// Replaces the last n^2 entries of m by their gradient, given that of the token's new comb_mix.
template <int kN, int kRoom>
SENNIT_INLINE void differentiate_comb_mix(const mhc::Params& p, const float* upstream,
                                          KeptDivisors<kRoom>& kept, float* entries) {
  const int n = p.streams;
  float gradient[kN][kN];
  load_square(upstream, n, 0, gradient);
  softmax_rows<kN>(n, entries);
  float eps[kN];
  SENNIT_UNROLL
  for (int line = 0; line < kN; ++line) eps[line] = line < n ? p.sinkhorn_eps : 1;
  SENNIT_NO_UNROLL
  for (int end = p.sinkhorn_iters; end > 0; end -= kKeptIterations) {
    const int first = end > kKeptIterations ? end - kKeptIterations : 0;
    float m[kN][kN];
    load_square(entries, n, 0, m, p.sinkhorn_eps);
    divide<true>(m, eps, kept.columns[0]);  // the first iteration leaves the rows alone
    SENNIT_NO_UNROLL
    for (int i = 1; i < end; ++i) {
      const int slot = i > first ? i - first : 0;
      divide<false>(m, eps, kept.rows[slot]);
      divide<true>(m, eps, kept.columns[slot]);
    }
    SENNIT_NO_UNROLL
    for (int slot = end - 1 - first; slot >= (first == 0 ? 1 : 0); --slot) {
      undo_divide<true>(m, gradient, kept.columns[slot]);
      undo_divide<false>(m, gradient, kept.rows[slot]);
    }
    if (first == 0) undo_divide<true>(m, gradient, kept.columns[0]);
  }
  undo_softmax(gradient, n, entries);
}

}  // namespace sennit::mhc::backward
