// The portable boundary's steps 5 and 6. A team of warps takes one token, and holds its u in registers.
#pragma once

#include "gpu/fp8.cuh"
#include "ops/mhc/mixes.h"
#include "ops/mhc/portable/rows.cuh"

namespace sennit::mhc::portable {

// A row that even the whole block cannot hold is read twice, chunk by chunk: for its norm, and for y.
template <class F>
class Collapse {
 public:
  // This thread's team takes `slot`, or the last of `tokens` again if that is past it.
  SENNIT_DEVICE Collapse(const Params& p, int team_threads, int first_token, int slot, int tokens,
                         Shared& shared)
      : p_(p),
        pitch_(team_threads * kVector<T>),
        token_(first_token + min(slot, tokens - 1)),
        writes_(slot < tokens),
        mixes_(shared.mixes[min(slot, tokens - 1)]),
        warp_squares_(shared.mixes[slot].warp_squares),
        member_(thread() & (team_threads - 1)) {}

  // For the whole block.
  SENNIT_DEVICE void run() {
    const bool norm = p_.norm_weight != nullptr;
    float squares = 0;
    float factor = 0;
    SENNIT_NO_UNROLL
    for (bool measuring = norm;;) {
      gather();
      Norm weights = {};
      if (norm) p_.norm_type == Type::kFloat32 ? fetch_norm<float>(weights) : fetch_norm<T>(weights);
      const bool last = chunk_ + kHeld * pitch_ >= p_.hidden;
      if (measuring) {
        add_squares(squares);
        if (last) factor = inverse_rms(team_sum(squares), p_.hidden, p_.norm_eps) * p_.norm_scale;
        if (!last || chunk_ != 0) {
          chunk_ = last ? 0 : chunk_ + kHeld * pitch_;
          measuring = !last;
          continue;
        }
      }
      if (norm)
        p_.norm_type == Type::kFloat32 ? normalise<float>(factor, weights) : normalise<T>(factor, weights);
      if (writes_) write();
      if (last) return;
      chunk_ += kHeld * pitch_;
    }
  }

 private:
  using T = typename F::Element;
  using Norm = Words[kHeld][kVector<T> / 4];  // room for fp32

  SENNIT_DEVICE int column(int i) const { return chunk_ + i * pitch_ + member_ * kVector<T>; }

  SENNIT_DEVICE void gather() {
    constexpr int kBatch = F::kUsual ? kUsualStreams : 1;
    const T* rows = static_cast<const T*>(p_.rows()) + int64_t{token_} * (F::streams(p_) * p_.hidden);
    float sums[kHeld][kVector<T>] = {};
    SENNIT_NO_UNROLL
    for (int stream = 0; stream < F::streams(p_); stream += kBatch) {
      Words words[kHeld][kBatch];
      SENNIT_UNROLL
      for (int k = 0; k < kHeld * kBatch; ++k) {
        const int own = F::within(p_, column(k / kBatch));
        words[k / kBatch][k % kBatch] =
            F::load_within(p_, rows + ((stream + k % kBatch) * p_.hidden + own), own, gpu::evict_first());
      }
      SENNIT_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        SENNIT_UNROLL
        for (int k = 0; k < kVector<T> * kBatch; ++k) {
          float& sum = sums[i][k / kBatch];
          sum = fmaf(mixes_.weights[stream + k % kBatch], gpu::value_at<T>(words[i][k % kBatch], k / kBatch),
                     sum);
        }
      }
    }
    SENNIT_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held_[i] = rounded<T>([&](int k) { return sums[i][k]; });
      if (column(i) >= p_.hidden) held_[i] = {};
    }
  }

  // The short sums come first, which keeps the long one's rounding error small.
  SENNIT_DEVICE void add_squares(float& squares) const {
    SENNIT_UNROLL
    for (const Words& u : held_) {
      float sum = 0;
      SENNIT_UNROLL
      for (int k = 0; k < kVector<T>; ++k) sum = fmaf(gpu::value_at<T>(u, k), gpu::value_at<T>(u, k), sum);
      squares += sum;
    }
  }

  SENNIT_DEVICE float team_sum(float value) const {
    value = gpu::lanes_sum(value);
    if (member_ % kLanes == 0) warp_squares_[member_ / kLanes] = value;
    __syncthreads();
    float sum = 0;
    SENNIT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp)
      sum += warp * kLanes * kVector<T> < pitch_ ? warp_squares_[warp] : 0;
    return sum;
  }

  template <class Weight>
  SENNIT_DEVICE void fetch_norm(Norm& weights) const {
    SENNIT_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int own = gpu::afresh(F::within(p_, column(i)));
      SENNIT_UNROLL
      for (int k = 0; k < kVector<T>; k += kVector<Weight>)
        weights[i][k / kVector<Weight>] =
            F::load_within(p_, static_cast<const Weight*>(p_.norm_weight) + own + k, own + k);
    }
  }

  template <class Weight>
  SENNIT_DEVICE void normalise(float factor, const Norm& weights) {
    constexpr int kEach = kVector<Weight>;
    SENNIT_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held_[i] = rounded<T>([&](int k) {
        return gpu::value_at<T>(held_[i], k) * factor *
               gpu::value_at<Weight>(weights[i][k / kEach], k % kEach);
      });
    }
  }

  SENNIT_DEVICE void write() {
    const Params& p = gpu::afresh(p_);
    const int64_t row = int64_t{token_} * p.hidden;
    if (p.y != nullptr) {
      SENNIT_UNROLL
      for (int i = 0; i < kHeld; ++i)
        F::store(p, static_cast<T*>(p.y) + row + column(i), column(i), held_[i]);
    }
    // The vectors move up one by one, so that the cast is compiled once.
    SENNIT_NO_UNROLL
    for (int i = 0; p.quant != Quant::kNone && i < kHeld; ++i) {
      F::store(p, p.y_fp8 + row + column(i), column(i), cast(gpu::afresh(p), held_[0], column(i)));
      SENNIT_UNROLL
      for (int k = 1; k < kHeld; ++k) held_[k - 1] = held_[k];
    }
  }

  // Neighbouring lanes hold a whole group.
  SENNIT_DEVICE auto cast(const Params& p, const Words& y, int column) const {
    float amax = gpu::lanes_max<32 / kVector<T>>(gpu::largest_magnitude<T>(y));
    const bool wide = group_size(p.quant) == 128;
    if (wide) amax = fmaxf(amax, gpu::from_lane_xor(amax, 32 / kVector<T>));
    if (wide) amax = fmaxf(amax, gpu::from_lane_xor(amax, 64 / kVector<T>));
    const int shift = wide ? 7 : 5;
    const int group = column >> shift;
    const float inverse = emit_scale(p, token_, group, amax, group << shift == column && column < p.hidden);
    const auto pair = [&](int k) {
      return gpu::pack_e4m3(gpu::value_at<T>(y, k) * inverse, gpu::value_at<T>(y, k + 1) * inverse) & 0xFFFFU;
    };
    gpu::Vector<uint32_t, kVector<T> / 4> bytes;
    SENNIT_UNROLL
    for (int i = 0; i < kVector<T> / 4; ++i) bytes[i] = pair(4 * i) | pair(4 * i + 2) << 16U;
    return bytes;
  }

  const Params& p_;
  int pitch_;  // from one of a thread's vectors to the next
  int token_;
  bool writes_;
  const Mixes& mixes_;
  float* warp_squares_;
  int member_;
  int chunk_ = 0;  // its first column
  Words held_[kHeld];
};

}  // namespace sennit::mhc::portable
