// The portable boundary's steps 2 to 4: from the slices' sums to the new mixes. A warp takes one token.
#pragma once

#include "ops/mhc/mixes.h"
#include "ops/mhc/portable/rows.cuh"

namespace sennit::mhc::portable {

template <class F>
class TokenMixes {
 public:
  SENNIT_DEVICE TokenMixes(const Params& p, int token, Mixes& mixes) : p_(p), token_(token), mixes_(mixes) {}

  // Leaves the entries of m, and the collapse's weights. After a wait that ran out, all are NaN.
  SENNIT_DEVICE void weigh(const Group& group, int slices, bool valid) const {
    constexpr float kNan = __builtin_nanf("");
    const int n = F::streams(p_);
    const float given = p_.pre_mix != nullptr ? p_.pre_mix[token_ * n + min(lane_, n - 1)] : 0;
    SENNIT_NO_UNROLL
    for (int i = lane_; i < group.sums; i += kLanes) {
      const int output = min(i, p_.outputs - 1);
      const float scale = p_.scale[output < n ? 0 : output < 2 * n ? 1 : 2];
      const float base = p_.base[output];
      const float* first = group.workspace + (static_cast<int>(token_ - group.first) * group.sums + i);
      const float sum = add_slices(first, gpu::afresh(group.slice_floats()), slices);
      const float value = i == group.sums - 1 ? projection_factor(p_, sum) : sum;  // the last is the squares
      mixes_.entries[i] = {valid ? value : kNan, scale, base};
    }
    gpu::sync_lanes();
    if (lane_ < n) mixes_.weights[lane_] = p_.pre_mix != nullptr && valid ? given : pre_mix();
  }

  // After `weigh`. Sinkhorn runs in one lane, which is quicker than any exchange between lanes.
  SENNIT_DEVICE void write() const {
    const int n = F::streams(p_);
    if (lane_ < n && p_.new_pre_mix != nullptr) p_.new_pre_mix[token_ * n + lane_] = pre_mix();
    if (p_.new_comb_mix == nullptr) return;
    if (lane_ < n) p_.new_post_mix[token_ * n + lane_] = sigmoid(entry(n + lane_)) * p_.post_scale;
    SENNIT_NO_UNROLL
    for (int first = 0; first < kSquare; first += kLanes)
      softmax((first + lane_) % kSquare, first + lane_ < kSquare);
    gpu::sync_lanes();
    if (lane_ == 0) n <= kUsualStreams ? iterate<kUsualStreams>() : iterate<kMost>();
    gpu::sync_lanes();
    SENNIT_NO_UNROLL
    for (int k = lane_; k < n * kMost; k += kLanes) {
      if (k % kMost < n) p_.new_comb_mix[(token_ * n + k / kMost) * n + k % kMost] = mixes_.shares[k];
    }
  }

 private:
  static constexpr int kMost = F::kMostStreams;
  static constexpr int kSquare = kMost * kMost;

  // A slice of two panels is the first level of the same tree, for as many panels as make two batches.
  SENNIT_DEVICE static float add_slices(const float* terms, int pitch, int slices) {
    float total = 0;
    SENNIT_NO_UNROLL
    for (int left = gpu::afresh(slices); left > 0; left -= kBatchSlices) {
      float tree[2 * kBatchSlices - 1];  // the leaves first
      SENNIT_UNROLL
      for (int i = 0; i < kBatchSlices; ++i, terms += pitch) tree[i] = i < left ? *terms : 0;
      SENNIT_UNROLL
      for (int i = 0; i < kBatchSlices - 1; ++i) tree[kBatchSlices + i] = tree[2 * i] + tree[2 * i + 1];
      total += tree[2 * kBatchSlices - 2];
    }
    return total;
  }

  SENNIT_DEVICE float entry(int output) const {
    const float inverse = mixes_.entries[most_sums(F::streams(p_)) - 1].sum;
    const auto& [sum, scale, base] = mixes_.entries[output];
    return logit(sum, inverse, scale, base);
  }

  SENNIT_DEVICE float pre_mix() const { return sigmoid(entry(lane_)) + p_.pre_eps; }

  // Entry k of a square of the most streams. Absent ones get the identity, which adds zeros to the others'
  // sums.
  SENNIT_DEVICE void softmax(int k, bool stores) const {
    const int n = F::streams(p_);
    const int i = k / kMost;
    const int j = k % kMost;
    const float own = entry((2 + min(i, n - 1)) * n + min(j, n - 1));
    const float power = __builtin_expf(own - gpu::lanes_max<kMost>(own));
    const float share = fmaf(power, reciprocal(gpu::lanes_sum<kMost>(j < n ? power : 0)), p_.sinkhorn_eps);
    if (stores) mixes_.shares[k] = max(i, j) < n ? share : i == j ? 1 : 0;
  }

  template <int kN>
  SENNIT_DEVICE void iterate() const {
    float m[kN][kN];
    SENNIT_UNROLL
    for (int k = 0; k < kN * kN; ++k) m[k / kN][k % kN] = mixes_.shares[k / kN * kMost + k % kN];
    sinkhorn(m, p_.sinkhorn_eps, p_.sinkhorn_iters);
    SENNIT_UNROLL
    for (int k = 0; k < kN * kN; ++k) mixes_.shares[k / kN * kMost + k % kN] = m[k / kN][k % kN];
  }

  const Params& p_;
  int64_t token_;
  Mixes& mixes_;
  int lane_ = thread() % kLanes;
};

}  // namespace sennit::mhc::portable
