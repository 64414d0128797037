// The portable `rows` launch. Some blocks own columns of the weights' gradients, and the rest own tokens.
#pragma once

#include "ops/mhc_backward/portable_elements.cuh"

namespace sennit::mhc::backward {

// A thread's column and group, from its block's index within a role. `rest` is what the index has left.
struct Span {
  int column;
  int group;
  int rest;

  SENNIT_DEVICE Span(const Arguments& a, int block) {
    const int spans = ceil_div(a.gradients.call.hidden, kThreads);
    column = block % spans * kThreads + static_cast<int>(threadIdx.x);
    group = block / spans % a.groups;
    rest = block / spans / a.groups;
  }
};

template <class E, int kN>
SENNIT_DEVICE void differentiate_fn(const Arguments& a, const Span& span) {
  constexpr int kLastQuad = kOutputsOf<kN> / 4 - 1;
  const Params& p = a.gradients.call;
  if (span.column >= p.hidden) return;
  const int64_t width = p.streams * p.hidden;
  const int column = span.rest % p.streams * p.hidden + span.column;
  const int first = kOutputsOf<kN> > kPortableOutputs ? span.rest / p.streams * kPortableOutputs : 0;
  float sums[kPortableOutputs]{};
#pragma unroll 4
  for (int token = span.group; token < p.tokens; token += a.groups) {
    const float value = E::load(p.type, p.rows(), token * width + column);
    const auto* products = reinterpret_cast<const Quad*>(static_cast<const Factors<kN>*>(a.factors) + token);
    SENNIT_UNROLL
    for (int i = 0; i < kPortableOutputs; i += 4) {
      const Quad quad = products[min((first + i) / 4, kLastQuad)];
      SENNIT_UNROLL
      for (int k = 0; k < 4; ++k) sums[i + k] = multiply_add(quad[k], value, sums[i + k]);
    }
  }
  SENNIT_UNROLL
  for (int i = 0; i < kPortableOutputs; ++i) {
    if (first + i < p.outputs) a.fn_parts[(span.group * p.outputs + first + i) * width + column] = sums[i];
  }
}

template <class E, int kN>
SENNIT_DEVICE void differentiate_norm_weight(const Arguments& a, const Span& span) {
  const Gradients& g = a.gradients;
  const Params& p = g.call;
  if (span.column >= p.hidden) return;
  float sum = 0;
SENNIT_UNROLL_BY(kN == kFewStreams ? 4 : 1)
  for (int64_t token = span.group; token < p.tokens && g.y != nullptr; token += a.groups) {
    const Factors<kN>& factors = static_cast<const Factors<kN>*>(a.factors)[token];
    float rows[kN];
    E::load_streams(p, p.rows(), token, span.column, rows);
    const float given = factors.upstream * E::load(p.type, g.y, token * p.hidden + span.column);
    sum = multiply_add(given, dot(p.streams, factors.weights, rows), sum);
  }
  a.norm_parts[span.group * p.hidden + span.column] = sum;
}

template <int kN>
struct TokenCoefficients {
  Factors<kN> factors;
  float mixes[kN + 1][kN];  // comb_mix, then post_mix
};

// params.h's formula for one column.
template <class E, int kN>
SENNIT_DEVICE void find_row_gradients(const Gradients& g, const Factors<kN>& factors, int64_t token,
                                      int column, float (&gradient)[kN]) {
  const Params& p = g.call;
  E::load_streams(p, g.new_residual, token, column, gradient);
  if (p.fn == nullptr) return;
  float rows[kN];
  E::load_streams(p, p.rows(), token, column, rows);
  const float given = E::upstream(g, token, column);
  float projected[kN]{};
SENNIT_UNROLL_BY(kN == kFewStreams ? 8 : 1)
  for (int o = 0; o < p.outputs; ++o) {
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) {
      const float weight = p.fn[(o * p.streams + min(j, p.streams - 1)) * p.hidden + column];
      projected[j] = multiply_add(factors.products[o], weight, projected[j]);
    }
  }
  const float of_u =
      multiply_add(factors.upstream, given, factors.collapsed * dot(p.streams, factors.weights, rows));
  SENNIT_UNROLL
  for (int j = 0; j < kN; ++j) {
    gradient[j] += multiply_add(factors.weights[j], of_u, multiply_add(factors.rows, rows[j], projected[j]));
  }
}

// By one warp.
template <class E, int kN>
SENNIT_DEVICE void differentiate_rows(const Gradients& g, const TokenCoefficients<kN>& own, int64_t token) {
  const Params& p = g.call;
  const int n = p.streams;
  float dots[kN + 1][kN]{};
  SENNIT_NO_UNROLL
  for (int column = gpu::lane(); column < p.hidden; column += kLanes) {
    float inputs[kN];
    E::load_streams(p, g.comb_mix != nullptr ? p.residual : nullptr, token, column, inputs);
    const float x = E::load_or_zero(p, g.post_mix != nullptr ? p.x : nullptr, token * p.hidden + column);
    float gradient[kN];
    find_row_gradients<E>(g, own.factors, token, column, gradient);
    if (g.x != nullptr) E::store(p.type, g.x, token * p.hidden + column, dot(n, own.mixes[kN], gradient));
    SENNIT_UNROLL
    for (int i = 0; i < kN; ++i) {
      if (g.residual != nullptr && i < n) {
        E::store(p.type, g.residual, (token * n + i) * p.hidden + column, dot(n, own.mixes[i], gradient));
      }
      SENNIT_UNROLL
      for (int row = 0; row <= kN; ++row) {
        dots[row][i] = multiply_add(row < kN ? inputs[row] : x, gradient[i], dots[row][i]);
      }
    }
  }
  SENNIT_UNROLL
  for (int k = 0; k < (kN + 1) * kN; ++k) {
    const int i = k / kN;
    const int j = k % kN;
    const float sum = gpu::lanes_sum(dots[i][j]);
    if (gpu::lane() != 0 || j >= n) continue;
    if (i == kN && g.post_mix != nullptr) g.post_mix[token * n + j] = sum;
    if (i < n && g.comb_mix != nullptr) g.comb_mix[(token * n + i) * n + j] = sum;
  }
}

template <int kN>
SENNIT_DEVICE void load_coefficients(const Arguments& a, int64_t token, TokenCoefficients<kN>& own) {
  const Params& p = a.gradients.call;
  const int n = p.streams;
  if (p.fn != nullptr && gpu::lane() * sizeof(Quad) < sizeof own.factors) {
    reinterpret_cast<Quad*>(&own.factors)[gpu::lane()] =
        reinterpret_cast<const Quad*>(static_cast<const Factors<kN>*>(a.factors) + token)[gpu::lane()];
  }
  for (int k = gpu::lane(); k < (n + 1) * n; k += kLanes) {
    const bool post = k >= n * n;
    float mix = post || k / n == k % n ? 1 : 0;
    if (p.source == Source::kMix) mix = post ? p.post_mix[token * n + k % n] : p.comb_mix[token * n * n + k];
    own.mixes[post ? kN : k / n][k % n] = mix;
  }
}

template <class E, int kN>
SENNIT_DEVICE void portable_rows(const Arguments& a, TokenCoefficients<kN> (&coefficients)[kTileTokens]) {
  const PortableRows roles(a);
  int block = static_cast<int>(blockIdx.x);
  if (block < roles.fn_blocks) return differentiate_fn<E, kN>(a, Span(a, block));
  block -= roles.fn_blocks;
  if (block < roles.norm_blocks) return differentiate_norm_weight<E, kN>(a, Span(a, block));
  const int first = (block - roles.norm_blocks) * kTileTokens;
  const int count = min(kTileTokens, a.gradients.call.tokens - first);
  for (int t = gpu::warp(); t < count; t += kThreads / kLanes)
    load_coefficients(a, first + t, coefficients[t]);
  __syncthreads();
  for (int t = gpu::warp(); t < count; t += kThreads / kLanes) {
    differentiate_rows<E>(a.gradients, coefficients[t], first + t);
  }
}

}  // namespace sennit::mhc::backward
