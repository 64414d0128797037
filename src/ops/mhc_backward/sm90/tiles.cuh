// What the two Hopper passes share: a block's walk over its tiles, and dot products within a token.
#pragma once

#include "gpu/sync.cuh"
#include "ops/mhc/sm90/projection.cuh"
#include "ops/mhc_backward/sm90/params.h"

namespace sennit::mhc::backward {

using gpu::Words;
using sm90::kVector;
using sm90::own_column;
using sm90::own_row;
using sm90::Quad;

// A block's work: one slice of every groups-th run of tokens, a run a step.
class WorkUnit {
 public:
  SENNIT_DEVICE WorkUnit(const Arguments& a, int step_tokens)
      : p_(a.gradients.call),
        slice_(static_cast<int>(blockIdx.x % a.slices)),
        group_(static_cast<int>(blockIdx.x / a.slices)),
        steps_(ceil_div(ceil_div(p_.tokens, step_tokens) - group_, a.groups)),
        groups_(a.groups),
        step_tokens_(step_tokens) {}

  [[nodiscard]] SENNIT_DEVICE int slice() const { return slice_; }
  [[nodiscard]] SENNIT_DEVICE int group() const { return group_; }
  [[nodiscard]] SENNIT_DEVICE int column() const { return slice_ * kSliceWidth + own_column(); }
  [[nodiscard]] SENNIT_DEVICE int first_token(int step) const {
    return (step * groups_ + group_) * step_tokens_;
  }

  // The one that this warp copies. Slots past the last token repeat it.
  [[nodiscard]] SENNIT_DEVICE int copied_token(int step, int tile = 0) const {
    return min(first_token(step) + tile * kTileTokens + static_cast<int>(threadIdx.x / gpu::kLanes),
               p_.tokens - 1);
  }

  // Starts the copy of this warp's token, from a tensor with kRows rows a token. One that the call lacks
  // reads as zeros: a copy of no bytes touches no global memory, and needs no branch.
  template <int kRows>
  SENNIT_DEVICE void load_rows(TileRow* to, const void* tensor, int token, gpu::CachePolicy policy) const {
    const int column = gpu::lane() * kVector;
    const uint32_t row_bytes = p_.hidden * sizeof(gpu::bf16);
    const uint64_t first = reinterpret_cast<uint64_t>(tensor) +
                           uint64_t{kRows * row_bytes} * uint32_t(token) +
                           (slice_ * kSliceWidth + column) * uint32_t{sizeof(gpu::bf16)};
    SENNIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                       gpu::shared_address(&to[row][threadIdx.x / gpu::kLanes][column])),
                   "l"(first + row * row_bytes), "r"(tensor != nullptr ? 16 : 0), "l"(policy.bits)
                   : "memory");
    }
  }

  // The pass has these, of which `compute` leaves each warp's sums in buffer step % 2 for `flush`:
  //   load(step, stage)   load_weights()   compute(weights, step, stage)   flush(step)
  // One barrier a step says that a stage has landed, that the last is spent, and that its sums are ready.
  template <int kStages, class Pass>
  SENNIT_DEVICE void run(Pass& pass) const {
    const auto load = [&](int step, int stage) {
      if (step < steps_) pass.load(step, stage);
      gpu::commit_copies();
    };
    SENNIT_NO_UNROLL
    for (int step = 0; step < kStages - 1; ++step) load(step, step);
    const auto weights = pass.load_weights();
    int stage = 0;
    SENNIT_NO_UNROLL
    for (int step = 0;; ++step) {
      gpu::wait_for_copies<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1, stage == 0 ? kStages - 1 : stage - 1);
      if (step > 0) pass.flush(step - 1);
      if (step == steps_) return;
      pass.compute(weights, step, stage);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
  }

 private:
  const Params& p_;
  int slice_;
  int group_;
  int steps_;
  int groups_;
  int step_tokens_;
};

SENNIT_DEVICE Words own_words(const TileRow& row) {
  return *reinterpret_cast<const Words*>(&row[own_row()][own_column()]);
}

using NormWeight = gpu::Vector<float, kVector>;

// This lane's eight weights, or ones.
SENNIT_DEVICE NormWeight load_norm_weight(const Params& p, int column) {
  const auto fill = [&](auto weight) {
    NormWeight weights;
    SENNIT_UNROLL
    for (int k = 0; k < kVector; ++k) weights[k] = static_cast<float>(weight(column + k));
    return weights;
  };
  if (p.norm_weight == nullptr) return fill([](int) { return 1; });
  if (p.norm_type == Type::kFloat32) {
    return fill([&](int at) { return static_cast<const float*>(p.norm_weight)[at]; });
  }
  return fill([&](int at) { return static_cast<const gpu::bf16*>(p.norm_weight)[at]; });
}

// One lane of each token's four gets the results of token_dots.
SENNIT_DEVICE bool holds_dots() { return gpu::lane() % 4 == own_row() / 2; }

// first . other and second . other over the warp's columns of a token: the diagonals of an mma.
SENNIT_DEVICE float2 token_dots(const Words& first, const Words& second, const Words& other) {
  float c[4]{};
  SENNIT_UNROLL
  for (int i = 0; i < 4; i += 2) {
    gpu::mma_bf16(c, {first[i], second[i], first[i + 1], second[i + 1]}, other[i], other[i + 1]);
  }
  return own_row() % 2 == 0 ? float2{c[0], c[2]} : float2{c[1], c[3]};
}

// The sum, in the warps' order, of one quad in each warp's record. `first` lies in the first record.
template <class Record>
SENNIT_DEVICE Quad add_up_warps(const float* first) {
  Quad sum{};
  SENNIT_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) {
    const Quad term = *reinterpret_cast<const Quad*>(first + warp * sizeof(Record) / sizeof(float));
    SENNIT_UNROLL
    for (int k = 0; k < 4; ++k) sum[k] += term[k];
  }
  return sum;
}

}  // namespace sennit::mhc::backward
