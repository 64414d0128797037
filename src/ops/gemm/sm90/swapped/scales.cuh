// The swapped GEMM's scale warps. They take the steps in turn, and give each its factors, for which they read
// the tokens' scales or make them by the cast.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/gemm/sm90/swapped/cast.cuh"

namespace sennit::gemm::sm90::swapped {

class ScaleWarp {
 public:
  SENNIT_DEVICE ScaleWarp(const Arguments& a, const Split& split, Shared& shared, int index)
      : a_(a),
        p_(a.product.call),
        shared_(shared),
        at_(a.product, split),
        turn_(index >> a.parts_log2),
        part_(index - (turn_ << a.parts_log2)) {}

  SENNIT_DEVICE void run() {
    if (turn_ >= a_.turns) return;
    at_.advance(turn_);
    ring_.advance(turn_);
    while (!at_.is_done()) {
      if (p_.recipe != Recipe::kBlock) {
        for_steps_of_tile([&] { publish_ones(); });
      } else {
        serve_tile();
      }
    }
  }

 private:
  // A lane has one group, and in each pass one token or weight.
  static constexpr int kPassLines = kLanes / kGroups;
  static constexpr int kChunks = kGroups == 1 ? 1 : kWeights / kGroup;

  SENNIT_DEVICE static int line(int pass) { return pass * kPassLines + gpu::lane() / kGroups; }
  SENNIT_DEVICE int own_k() const { return min(at_.k() + gpu::lane() % kGroups * kGroup, p_.k - 1); }
  SENNIT_DEVICE float* factors() const { return shared_.factors[ring_.index][gpu::lane() % kGroups]; }

  template <class Fill>
  SENNIT_DEVICE void for_steps_of_tile(Fill fill) {
    gpu::pdl_wait();
    SENNIT_NO_UNROLL
    do {
      if (at_.is_within(a_.last_steps)) gpu::pdl_trigger();
      fill();
      __syncwarp();
      if (gpu::elect_one()) pipeline(shared_).commit(ring_.index);
      ring_.advance(a_.turns);
    } while (at_.advance(a_.turns));
  }

  SENNIT_DEVICE void publish_ones() const {
    pipeline(shared_).acquire(ring_);
    for (int token = gpu::lane(); token < kTokens; token += kLanes) factors()[token] = 1;
  }

  SENNIT_DEVICE void serve_tile() {
    constexpr int kLoads = kColumnScales ? kWeights / kPassLines : kChunks;
    const TileLines lines{a_.product, at_.tile()};
    const ScaleReader weights =
        lines.scales_of_weights<kColumnScales ? kPassLines : kGroup>(kColumnScales ? line(0) : 0);
    weights.for_each<kLoads>(own_k(), [](int, const uint8_t* scale) { gpu::prefetch_line(scale); });

    // tokens(publish) calls publish(token, its scale) once the stage is free.
    const auto serve = [&](auto tokens) {
      for_steps_of_tile([&] {
        uint32_t bits[kLoads];
        weights.load(own_k(), p_.format_b.type, bits);
        const auto weight_scale = [&](int i) { return decode_scale(bits[i], p_.format_b.type); };
        tokens([&](int token, float scale) {
          if constexpr (kColumnScales) factors()[token] = scale;
          SENNIT_UNROLL
          for (int i = 0; !kColumnScales && i < kChunks; ++i)
            factors()[i * kTokens + token] = scale * weight_scale(i);
        });
        if (part_ != 0) return;
        SENNIT_UNROLL
        for (int i = 0; kColumnScales && i < kLoads; ++i) factors()[kTokens + line(i)] = weight_scale(i);
      });
    };
    if (casts(a_)) {
      const int live = a_.product.batch_tokens - static_cast<int>(at_.tile().token) - part_ * 8;
      serve([&](auto publish) { publish(part_ * 8 + gpu::lane() / 4, cast(live)); });
    } else {
      const ScaleReader tokens = lines.scales_of_tokens<kPassLines>(line(0));
      serve([&](auto publish) { load_token_scales(tokens, publish); });
    }
  }

  template <class Publish>
  SENNIT_DEVICE void load_token_scales(const ScaleReader& tokens, Publish publish) const {
    constexpr int kPasses = ceil_div(kTokens, kPassLines);
    uint32_t bits[kPasses];
    tokens.load(own_k(), p_.format_a.type, bits);
    pipeline(shared_).acquire(ring_);
    SENNIT_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      if (kTokens >= kPassLines || line(i) < kTokens)
        publish(line(i), decode_scale(bits[i], p_.format_a.type));
    }
  }

  // This warp's eight tokens.
  SENNIT_DEVICE float cast(int live) const {
    uint8_t* bytes = shared_.stages[ring_.index].tokens + part_ * kUncastOctetBytes;
    pipeline(shared_).acquire(ring_);  // or the next wait could take an old phase for this one
    gpu::barrier_wait(shared_.uncast_full[ring_.index], ring_.parity);
    const float scale = a_.uncast_type == Type::kBFloat16
                            ? cast_octet<gpu::bf16>(bytes, live, a_.power_of_two != 0)
                            : cast_octet<gpu::fp16>(bytes, live, a_.power_of_two != 0);
    gpu::fence_for_tma();
    return scale;
  }

  const Arguments& a_;
  const ProductParams& p_;
  Shared& shared_;
  StepCursor at_;
  int turn_;
  int part_;
  gpu::RingCursor<kStages> ring_;
};

}  // namespace sennit::gemm::sm90::swapped
