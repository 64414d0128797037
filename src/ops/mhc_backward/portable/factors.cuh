// The `factors` launch, which both tiers use. A block owns some tokens.
//
// Its time is one token's chain of dependent steps, however many tokens there are. So a thread recomputes one
// entry of m, and one warp undoes the tokens' Sinkhorn iterations while another awaits the gates' gradients.
#pragma once

#include "ops/mhc_backward/portable/elements.cuh"
#include "ops/mhc_backward/token.h"

namespace sennit::mhc::backward {

template <int kN>
SENNIT_DEVICE void gather_sums(const Arguments& a, int64_t first, int count, Token<kN>* tokens) {
  constexpr int kQuads = sizeof(Sums<kN>) / sizeof(Quad);
  constexpr int kFirstQuads = kOutputsOf<kN> / 4 + 1;  // products and squares
  const Quad* parts = static_cast<const Quad*>(a.sums) + first * kQuads;
  for (int i = static_cast<int>(threadIdx.x); i < count * kQuads; i += kFactorsThreads) {
    if (a.whole_sums == 0 && i % kQuads >= kFirstQuads) continue;
    reinterpret_cast<Quad*>(&tokens[i / kQuads].sums)[i % kQuads] =
        add_up(parts + i, int64_t{a.gradients.call.tokens} * kQuads, a.slices);
  }
}

// The sums of u, from the products between streams. False if the streams cancel so far that those
// products' rounding errors would show.
template <int kN>
SENNIT_DEVICE bool infer_collapsed(Token<kN>& token) {
  constexpr float kLeastRatio = 1.0F / 256;
  const float (&weights)[kN] = token.factors.weights;
  float squares = 0;
  float uncancelled = 0;
  SENNIT_UNROLL
  for (int j = 0; j < kN; ++j) {
    float sum = 0;
    SENNIT_UNROLL
    for (int i = 0; i < kN; ++i) sum = multiply_add(weights[i], token.sums.gram[gram_index(i, j)], sum);
    token.collapsed_dots[j] = sum;
    squares = multiply_add(weights[j], sum, squares);
    uncancelled = multiply_add(weights[j] * weights[j], token.sums.gram[gram_index(j, j)], uncancelled);
  }
  token.collapsed_squares = squares;
  return squares >= kLeastRatio * uncancelled;
}

// The same and Sums::upstream, by one warp from the rows themselves.
template <class R, int kN>
SENNIT_DEVICE void measure_collapsed(const Gradients& g, int64_t index, Token<kN>& token) {
  const Params& p = g.call;
  float squares = 0;
  float dots[kN]{};
  float upstream[kN]{};
  SENNIT_NO_UNROLL
  for (int column = gpu::lane() * kColumnsOf<R>; column < p.hidden; column += kLanes * kColumnsOf<R>) {
    const auto rows = Streams<R, kN>::load(p, p.rows(), index, column);
    rows.add_dots(load_upstream<R>(g, index, column), upstream);
    const R u = rows.weighted(token.factors.weights);
    rows.add_dots(u, dots);
    squares = u.dot(u, squares);
  }
  const auto publish = [](float& to, float part) {
    const float sum = gpu::lanes_sum(part);
    if (gpu::lane() == 0) to = sum;
  };
  publish(token.collapsed_squares, squares);
  SENNIT_UNROLL
  for (int j = 0; j < kN; ++j) {
    publish(token.collapsed_dots[j], dots[j]);
    publish(token.sums.upstream[j], upstream[j]);
  }
}

template <int kN>
SENNIT_DEVICE void store_factors(const Arguments& a, int64_t first, int count, const Token<kN>* tokens) {
  constexpr int kQuads = sizeof(Factors<kN>) / sizeof(Quad);
  const int thread = static_cast<int>(threadIdx.x);
  for (int i = thread; i < count * kQuads; i += kFactorsThreads) {
    static_cast<Quad*>(a.factors)[first * kQuads + i] =
        reinterpret_cast<const Quad*>(&tokens[i / kQuads].factors)[i % kQuads];
  }
  if (thread * sizeof(float) >= sizeof(Shares<kN>)) return;
  float sum = 0;
  SENNIT_UNROLL
  for (int t = 0; t < kFactorsTokens; ++t)
    sum += t < count ? reinterpret_cast<const float*>(&tokens[t].shares)[thread] : 0;
  reinterpret_cast<float*>(static_cast<Shares<kN>*>(a.shares) + blockIdx.x)[thread] = sum;
}

template <int kN>
SENNIT_DEVICE void find_factors(const Arguments& a) {
  __shared__ Token<kN> tokens[kFactorsTokens];
  __shared__ bool unmeasured[kFactorsTokens];
  const Gradients& g = a.gradients;
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t first = int64_t{blockIdx.x} * kFactorsTokens;
  const int count = min(kFactorsTokens, g.call.tokens - static_cast<int>(first));

  // Its loads are under way while the sums come.
  const Affine affine(g.call, thread % kOutputsOf<kN>);
  gather_sums(a, first, count, tokens);
  __syncthreads();
  constexpr int kAtOnce = kFactorsThreads / kOutputsOf<kN>;
  if (thread < kAtOnce * kOutputsOf<kN>) {
    for (int t = thread / kOutputsOf<kN>; t < count; t += kAtOnce)
      tokens[t].recompute_entry(g.call, first + t, projection_factor(g.call, tokens[t].sums.squares), affine);
  }
  __syncthreads();
  if (thread < count) {
    const bool inferred = kN == kFewStreams && a.whole_sums != 0 && infer_collapsed(tokens[thread]);
    unmeasured[thread] = g.y != nullptr && !inferred;
  }
  __syncthreads();
  for (int t = gpu::warp(); t < count; t += kFactorsThreads / kLanes) {
    if (!unmeasured[t]) continue;
    with_runs<kWidthFor<kN>>(g.call, [&]<class R>(R) { measure_collapsed<R>(g, first + t, tokens[t]); });
  }
  __syncthreads();
  if (const int t = gpu::lane(); t < count) {
    if (thread / kLanes == 0) tokens[t].differentiate_comb(g, first + t);
    if (thread / kLanes == 1) tokens[t].differentiate_gates(g, first + t);
  }
  __syncthreads();
  if (thread < count) tokens[thread].differentiate_logits(g.call);
  __syncthreads();
  store_factors(a, first, count, tokens);
}

}  // namespace sennit::mhc::backward
