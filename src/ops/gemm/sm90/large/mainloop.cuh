// The large GEMM's sums over K. It takes stages as they come, and knows nothing of whose tiles they hold.
#pragma once

#include "ops/gemm/sm90/large/factors.cuh"
#include "ops/gemm/sm90/large/scheduler.cuh"
#include "ops/gemm/sm90/promotion.cuh"

namespace sennit::gemm::sm90::large {

using Sums = float[kWaves][kValues];

// Where value `i` of a thread lies in the tile.
SENNIT_DEVICE int row_of(int warp, int wave, int i, int lane) {
  return wave * kWaveRows + warp * 16 + lane / 4 + i % 4 / 2 * 8;
}
SENNIT_DEVICE int column_of(int i, int lane) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

class Mainloop {
 public:
  SENNIT_DEVICE Mainloop(const ProductParams& p, const Split& split, Shared& shared, int warp)
      : p_(p),
        steps_(split.end_step - split.first_step),
        shared_(shared),
        rows_(gpu::MatrixDescriptor::of(shared.stages[0].tokens[warp / 4 * 64]).kept()),
        columns_(gpu::MatrixDescriptor::of(shared.stages[0].weights).kept()),
        first_token_(gpu::from_lane(row_of(warp, 0, 0, gpu::lane()), gpu::lane())) {}

  // Without kOverlaps, it calls last_use(wave) before it overwrites that wave's sums, and then after() at
  // each step. Both run under a wgmma.
  template <bool kUsual, class LastUse, class After>
  SENNIT_DEVICE void run(Sums& sums, LastUse last_use, After after) {
    if constexpr (kOverlaps) {
      SENNIT_UNROLL
      for (float& sum : sums[0]) sum = 0;
    }
    with_types<kUsual>(p_.a_type, p_.b_type, [&]<Type kRows, Type kColumns> {
      // The rarer types do without the longer code.
      if constexpr (kOverlaps) {
        constexpr int kRun = !kUsual ? 1 : kGroups == 1 ? 8 : 4;
        promote_under_next_group<kRows, kColumns, kGroups, kRun>(*this, steps_, sums[0]);
      } else {
        promote_in_turns<kRows, kColumns, kUsual ? 2 : 1>(sums, last_use, after);
      }
    });
  }

  // The rest is what promote_under_next_group asks for.
  SENNIT_DEVICE uint32_t wait() {
    const uint32_t stage = ring_.index;
    operand_pipeline(shared_).wait(ring_);
    ring_.advance();
    return stage;
  }

  SENNIT_DEVICE auto rows(uint32_t stage) const { return rows_.in_stage<sizeof(Stage)>(stage); }
  SENNIT_DEVICE auto columns(uint32_t stage) const { return columns_.in_stage<sizeof(Stage)>(stage); }

  SENNIT_DEVICE Factors factors(uint32_t stage, int group) {
    Factors own;
    const bool has_scales = kAlwaysScales || p_.recipe == Recipe::kBlock;
    SENNIT_UNROLL
    for (int i = 0; i < kWaves * 2; ++i) {
      const int token = first_token_ + i / 2 * kWaveRows + i % 2 * 8;
      own.tokens[i / 2][i % 2] = has_scales ? shared_.token_scales[stage][token][group] : 1;
    }
    own.weights.load(shared_.chunk_scales[scale_ring_.index][group], has_scales);
    if (group == kGroups - 1) scale_ring_.advance();
    return own;
  }

  SENNIT_DEVICE void release(uint32_t stage) const {
    __syncwarp();
    if constexpr (kPaired) {
      if (gpu::lane() < 2) operand_pipeline(shared_).release_in_block(stage, gpu::lane());
    } else {
      if (gpu::lane() == 0) operand_pipeline(shared_).release(stage);
    }
  }

 private:
  // With registers for one product only, one warpgroup promotes while the other has the tensor cores.
  template <Type kRows, Type kColumns, int kUnrolled, class LastUse, class After>
  SENNIT_DEVICE void promote_in_turns(Sums& sums, LastUse last_use, After after) {
    float part[kValues];
    bool is_full = false;
    // The other warpgroup's product barely covers this one's sums, so all else goes under its own product.
    const auto add_step = [&]<bool kFirst>(auto meanwhile) {
      if (!is_full) operand_pipeline(shared_).wait(ring_);
      const uint32_t stage = ring_.index;
      Factors own;
      SENNIT_UNROLL
      for (int wave = 0; wave < kWaves; ++wave) {
        start_group<kRows, kColumns, 1>(part, rows(stage).plus(wave * kWaveRows * kDepth), columns(stage), 0);
        if (wave == 0) own = factors(stage, 0);
        meanwhile(wave);
        if (wave == kWaves - 1) {
          ring_.advance();
          is_full = operand_pipeline(shared_).is_full(ring_);
        }
        gpu::wgmma_wait<0>();
        if (wave == kWaves - 1) release(stage);
        promote<kFirst>(part, [&](int i) { return own(i, wave); }, sums[wave]);
      }
    };
    add_step.template operator()<true>(last_use);
    SENNIT_UNROLL_BY(kUnrolled)
    for (int left = steps_ - 1; left > 0; --left) {
      add_step.template operator()<false>([&](int wave) {
        if (wave == 0) after();
      });
    }
  }

  const ProductParams& p_;
  int steps_;  // at least 1
  Shared& shared_;
  gpu::MatrixDescriptor rows_;  // in the first stage
  gpu::MatrixDescriptor columns_;
  int first_token_;
  gpu::RingCursor<kStages> ring_;
  gpu::RingCursor<kScaleRing> scale_ring_;
};

// Split-K. Each block leaves its sums in its spent stages, and each warp's rows are added up, in rank
// order, by one block of the cluster. Returns whether that is this one.
SENNIT_DEVICE bool add_splits(const TiledProduct& p, const Split& split, Shared& shared, int warp,
                              Sums& sums) {
  constexpr int kThreads = kConsumerWarps * kLanes;
  constexpr int kQuads = kWaves * kValues / 4;
  static_assert(kPaired || kQuads * kThreads * sizeof(float4) <= sizeof(shared.stages));
  float4* own = reinterpret_cast<float4*>(shared.stages) + threadIdx.x;
  const auto quad = [&](int i) { return &sums[i * 4 / kValues][i * 4 % kValues]; };
  gpu::NamedBarrier<kThreads>{1}.sync();
  SENNIT_UNROLL
  for (int i = 0; i < kQuads; ++i) own[i * kThreads] = {quad(i)[0], quad(i)[1], quad(i)[2], quad(i)[3]};
  gpu::publish_shared();
  gpu::cluster_sync();
  const bool owner = warp % p.splits == split.rank;
  SENNIT_UNROLL
  for (int i = 0; i < kQuads * 4; ++i) quad(i / 4)[i % 4] = 0;
  constexpr int kAtOnce = kQuads <= 4   ? 4
                          : kQuads <= 8 ? 2
                                        : 1;  // ranks, so that about 16 loads are in flight
  SENNIT_NO_UNROLL
  for (int first = 0; owner && first < p.splits; first += kAtOnce) {
    constexpr int kBatch = kQuads < 16 ? kQuads : 16;
    SENNIT_UNROLL
    for (int start = 0; start < kQuads; start += kBatch) {
      float4 terms[kAtOnce][kBatch] = {};
      SENNIT_UNROLL
      for (int i = 0; i < kAtOnce * kBatch; ++i) {
        if (first + i / kBatch >= p.splits || start + i % kBatch >= kQuads) continue;
        const uint32_t address =
            gpu::in_block(own, first + i / kBatch) + (start + i % kBatch) * kThreads * sizeof(float4);
        terms[i / kBatch][i % kBatch] = gpu::load_from_block(address);
      }
      SENNIT_UNROLL
      for (int i = 0; i < kAtOnce * kBatch; ++i) {
        if (start + i % kBatch >= kQuads) continue;
        const float4 term = terms[i / kBatch][i % kBatch];
        float* sum = quad(start + i % kBatch);
        sum[0] += term.x, sum[1] += term.y, sum[2] += term.z, sum[3] += term.w;
      }
    }
  }
  return owner;
}

}  // namespace sennit::gemm::sm90::large
