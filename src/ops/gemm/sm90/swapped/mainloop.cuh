// The swapped GEMM's sums over K.
#pragma once

#include "ops/gemm/sm90/promotion.cuh"
#include "ops/gemm/sm90/swapped/shared.cuh"

namespace sennit::gemm::sm90::swapped {

// Lane 4g + q of warp w holds, in value 4j + i, weight 16 (w % 4) + g + 8 (i / 2), and its warpgroup's token
// 8j + 2q + i % 2.
inline constexpr int kValues = kFragments * 4;
inline constexpr int kOwnTokens = kFragments * 8;  // of a warpgroup
using Sums = float[kValues];

class Mainloop {
 public:
  SENNIT_DEVICE Mainloop(const Arguments& a, const Split& split, Shared& shared, int warp)
      : p_(a.product.call),
        steps_(split.end_step - split.first_step),
        shared_(shared),
        weights_(gpu::MatrixDescriptor::of(shared.stages[0].weights).kept()),
        tokens_(gpu::MatrixDescriptor::of(shared.stages[0].tokens + warp / 4 * kOwnTokens * kDepth,
                                          casts(a) ? kUncastOctetBytes : 1024)
                    .kept()),
        warp_(warp) {}

  SENNIT_DEVICE void run(Sums& sums) {
    SENNIT_UNROLL
    for (float& sum : sums) sum = 0;
    if (rarer_type(p_) == Type::kE4m3) return add_steps</*kUsual=*/true>(sums);
    add_steps</*kUsual=*/false>(sums);
  }

 private:
  template <bool kUsual>
  SENNIT_DEVICE void add_steps(Sums& sums) {
    constexpr int kRun = !kUsual ? 1 : kGroups == 1 ? 4 : 2;  // the rarer types do without the longer code
    with_types<kUsual>(p_.b_type, p_.a_type, [&]<Type kRows, Type kColumns> {
      Stages stages{*this};
      promote_under_next_group<kRows, kColumns, kGroups, kRun>(stages, steps_, sums);
    });
  }

  struct Factors {
    float2 tokens[kFragments];
    float weights[2];

    SENNIT_DEVICE float operator()(int i) const {
      const float factor = i % 2 == 0 ? tokens[i / 4].x : tokens[i / 4].y;
      return kColumnScales ? factor * weights[i % 4 / 2] : factor;
    }
  };

  struct Stages {
    Mainloop& loop;

    SENNIT_DEVICE uint32_t wait() const {
      const uint32_t stage = loop.ring_.index;
      pipeline(loop.shared_).wait(loop.ring_);
      loop.ring_.advance();
      return stage;
    }

    SENNIT_DEVICE auto rows(uint32_t stage) const { return loop.weights_.in_stage<sizeof(Stage)>(stage); }
    SENNIT_DEVICE auto columns(uint32_t stage) const { return loop.tokens_.in_stage<sizeof(Stage)>(stage); }

    SENNIT_DEVICE Factors factors(uint32_t stage, int group) const {
      const float* all = loop.shared_.factors[stage][group];
      const int chunk = kGroups == 1 || kColumnScales ? 0 : loop.warp_ % 4 / 2;
      Factors own;
      SENNIT_UNROLL
      for (int i = 0; i < kFragments; ++i)
        own.tokens[i] = reinterpret_cast<const float2*>(all + chunk * kTokens +
                                                        loop.warp_ / 4 * kOwnTokens)[i * 4 + gpu::lane() % 4];
      SENNIT_UNROLL
      for (int i = 0; kColumnScales && i < 2; ++i)
        own.weights[i] = all[kTokens + loop.warp_ % 4 * 16 + i * 8 + gpu::lane() / 4];
      return own;
    }

    SENNIT_DEVICE void release(uint32_t stage) const {
      __syncwarp();
      if (gpu::lane() == 0) pipeline(loop.shared_).release(stage);
    }
  };

  const ProductParams& p_;
  int steps_;  // at least 1
  Shared& shared_;
  gpu::MatrixDescriptor weights_;  // in the first stage
  gpu::MatrixDescriptor tokens_;
  int warp_;
  gpu::RingCursor<kStages> ring_;
};

}  // namespace sennit::gemm::sm90::swapped
