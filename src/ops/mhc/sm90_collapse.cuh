// The Hopper boundary's steps 5 and 6: from a token's rows and weights to y.
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/memory.cuh"
#include "ops/mhc/mixes.h"
#include "ops/mhc/sm90_schedule.cuh"
#include "ops/mhc/sm90_step1.cuh"

namespace sennit::mhc::sm90 {

// The collapse warps take one token at a time. A thread owns eight of each 2048 columns, so its part
// of the cache is private to it, and a warp is wholly inside the row or wholly past its end.
class Collapse {
 public:
  SENNIT_DEVICE Collapse(const Params& p, CollapseCache& cache, Mailbox& mailbox, int warp)
      : p_(p), cache_(cache), mailbox_(mailbox), warp_(warp) {}

  SENNIT_DEVICE void run() {
    cache_norm_weight();
    int finished = 0;  // a bit for each balancer that has run out of tokens
    for (int balancer = 0; finished != (1 << kBalancers) - 1; balancer = (balancer + 1) % kBalancers) {
      if ((finished >> balancer & 1) != 0) continue;
      token_ready(balancer).sync();
      token_ = mailbox_.token[balancer];
      if (token_ >= p_.tokens) {
        finished |= 1 << balancer;
        continue;
      }
      start_loading();
      weights_ready(balancer).sync();
      weights_ = *reinterpret_cast<const Quad*>(mailbox_.weights);
      const float squares = gpu::lanes_sum(collapse_row());
      if (gpu::lane() == 0) mailbox_.warp_squares[warp_] = squares;
      collapse_barrier().sync();
      write_y();
    }
    gpu::wait_for_copies<0>();
  }

 private:
  static constexpr int kStep = kCollapseWarps * kLanes * kVector;
  static constexpr int kCachedSteps = kCachedColumns / kStep;
  static_assert(kHiddenStep % (kLanes * kVector) == 0);

  SENNIT_DEVICE bool inside(int step) const { return step * kStep + warp_ * kLanes * kVector < p_.hidden; }
  SENNIT_DEVICE int column(int step) const { return step * kStep + (warp_ * kLanes + gpu::lane()) * kVector; }
  SENNIT_DEVICE int norm_bytes() const { return p_.norm_type == Type::kFloat32 ? 4 : 2; }

  SENNIT_DEVICE Words& cached(int stream, int step) const {
    return *reinterpret_cast<Words*>(&cache_.rows[stream][column(step)]);
  }

  SENNIT_DEVICE const gpu::bf16* row(int stream) const {
    return static_cast<const gpu::bf16*>(p_.rows()) + (int64_t{token_} * kStreams + stream) * p_.hidden +
           column(0);
  }

  SENNIT_DEVICE void cache_norm_weight() {
    if (p_.norm_weight == nullptr) return;
    SENNIT_NO_UNROLL
    for (int step = 0; step < kCachedSteps && inside(step); ++step) {
      const int byte = column(step) * norm_bytes();
      const uint8_t* from = static_cast<const uint8_t*>(p_.norm_weight) + byte;
      gpu::copy_async(cache_.norm_weight + byte, from);
      if (norm_bytes() == 4) gpu::copy_async(cache_.norm_weight + byte + 16, from + 16);
    }
    gpu::commit_copies();
  }

  SENNIT_DEVICE void start_loading() {
    const gpu::bf16* rows[kStreams] = {row(0), row(1), row(2), row(3)};
    SENNIT_UNROLL
    for (int step = 0; step < kCachedSteps; ++step) {
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        if (inside(step)) gpu::copy_async(&cached(j, step), rows[j] + step * kStep, gpu::evict_first());
      }
      gpu::commit_copies();
    }
  }

  SENNIT_DEVICE static Words pack(const float (&v)[kVector]) {
    return {gpu::pack_bf16(v[0], v[1]), gpu::pack_bf16(v[2], v[3]), gpu::pack_bf16(v[4], v[5]),
            gpu::pack_bf16(v[6], v[7])};
  }

  template <class Load>
  SENNIT_DEVICE Words collapse(Load load) const {
    float u[kVector];
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const Words stream = load(j);
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i) u[i] = fmaf(weights_[j], gpu::bf16_at(stream, i), j == 0 ? 0 : u[i]);
    }
    return pack(u);
  }

  SENNIT_DEVICE Words collapse_uncached(int step) const {
    return collapse([&](int j) { return gpu::load_l2(row(j) + step * kStep, gpu::evict_normal()); });
  }

  // Caches u, and returns this thread's share of its squares.
  SENNIT_DEVICE float collapse_row() {
    float squares[2] = {};
    const auto add_squares = [&](const Words& u) {
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i)
        squares[i % 2] = fmaf(gpu::bf16_at(u, i), gpu::bf16_at(u, i), squares[i % 2]);
    };
    int step = 0;
    SENNIT_NO_UNROLL
    for (; step < kCachedSteps && inside(step); ++step) {
      gpu::wait_for_copies<kCachedSteps - 1>();
      gpu::commit_copies();  // an empty group, so that the same wait covers the next step
      const Words u = collapse([&](int j) { return cached(j, step); });
      cached(0, step) = u;
      add_squares(u);
    }
    SENNIT_NO_UNROLL
    for (; inside(step); ++step) add_squares(collapse_uncached(step));
    return squares[0] + squares[1];
  }

  SENNIT_DEVICE Words normalize(const Words& u, float factor, const void* norm_weight, int step) const {
    if (p_.norm_weight == nullptr) return u;
    const auto* weight = reinterpret_cast<const Words*>(static_cast<const uint8_t*>(norm_weight) +
                                                        column(step) * norm_bytes());
    float y[kVector];
    if (p_.norm_type == Type::kFloat32) {
      const Words halves[2] = {weight[0], weight[1]};
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i)
        y[i] = gpu::bf16_at(u, i) * factor * __uint_as_float(halves[i / 4][i % 4]);
    } else {
      const Words all = weight[0];
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i) y[i] = gpu::bf16_at(u, i) * factor * gpu::bf16_at(all, i);
    }
    return pack(y);
  }

  SENNIT_DEVICE void store(const Words& y, int step) const {
    const int64_t at = int64_t{token_} * p_.hidden + column(step);
    if (p_.y != nullptr) gpu::store(static_cast<gpu::bf16*>(p_.y) + at, y);
    if (p_.quant == Quant::kNone) return;
    const int shift = p_.quant == Quant::kGroups32 ? 5 : 7;
    float amax = gpu::largest_magnitude(y);
    amax = shift == 5 ? gpu::lanes_max<32 / kVector>(amax) : gpu::lanes_max<128 / kVector>(amax);
    const int group = column(step) >> shift;
    const float factor = emit_scale(p_, token_, group, amax, group << shift == column(step));
    *reinterpret_cast<uint2*>(p_.y_fp8 + at) = gpu::scale_to_e4m3(y, factor);
  }

  SENNIT_DEVICE void write_y() const {
    float squares = 0;
    SENNIT_UNROLL
    for (const float part : mailbox_.warp_squares) squares += part;
    const float factor = inverse_rms(squares, p_.hidden, p_.norm_eps) * p_.norm_scale;
    int step = 0;
    SENNIT_NO_UNROLL
    for (; step < kCachedSteps && inside(step); ++step)
      store(normalize(Words(cached(0, step)), factor, cache_.norm_weight, step), step);
    SENNIT_NO_UNROLL
    for (; inside(step); ++step)
      store(normalize(collapse_uncached(step), factor, p_.norm_weight, step), step);
  }

  const Params& p_;
  CollapseCache& cache_;
  Mailbox& mailbox_;
  int warp_;
  uint32_t token_;
  Quad weights_;
};

}  // namespace sennit::mhc::sm90
