// The Hopper GEMM's sums over K. It takes stages as they come, and knows nothing of whose tiles they hold.
#pragma once

#include "gpu/wgmma.cuh"
#include "ops/gemm/sm90/scheduler.cuh"

namespace sennit::gemm::sm90 {

// The consumers' warpgroups take 64 rows each, as many times as the tile needs.
inline constexpr int kWaveRows = kConsumerWarps * 16;
inline constexpr int kWaves = kTiling.rows() / kWaveRows;
inline constexpr int kValues = kTiling.columns() / 2;  // in each thread, for each wave

// Whether a thread has registers for its sums and two steps' products.
inline constexpr bool kOverlaps = kWaves == 1 && kValues <= (kConsumerWarps == 4 ? 72 : 64);

// The larger tiles read scales of one where there are none, which costs them less than a branch.
inline constexpr bool kAlwaysScales = !kOverlaps;

SENNIT_DEVICE void fill_absent_scales(const ProductParams& p, Shared& shared) {
  if (!kAlwaysScales || p.recipe == Recipe::kBlock) return;
  const auto fill = [](auto& scales) {
    for (int i = threadIdx.x; i < sizeof(scales) / sizeof(float); i += kTiling.threads())
      reinterpret_cast<float*>(scales)[i] = 1;
  };
  fill(shared.token_scales);
  fill(shared.chunk_scales);
}

using Sums = float[kWaves][kValues];

// Where value `i` of this thread lies in the tile.
SENNIT_DEVICE int row_of(int warp, int wave, int i) {
  return wave * kWaveRows + warp * 16 + gpu::lane() / 4 + i % 4 / 2 * 8;
}
SENNIT_DEVICE int column_of(int i) { return i / 4 * 8 + gpu::lane() % 4 * 2 + i % 2; }

class Mainloop {
 public:
  SENNIT_DEVICE Mainloop(const ProductParams& p, const Split& split, Shared& shared, int warp)
      : p_(p),
        steps_(split.end_step - split.first_step),
        shared_(shared),
        rows_(kept(kSwapped ? shared.stages[0].weights[warp / 4 * 64]
                            : shared.stages[0].tokens[warp / 4 * 64])),
        columns_(kept(kSwapped ? shared.stages[0].tokens[0] : shared.stages[0].weights[0])),
        first_token_(gpu::from_lane(kSwapped ? column_of(0) : row_of(warp, 0, 0), gpu::lane())) {}

  SENNIT_DEVICE void run(Sums& sums) {
    SENNIT_UNROLL
    for (int i = 0; i < kWaves * kValues; ++i) sums[i / kValues][i % kValues] = 0;
    const bool rows_e4m3 = (kSwapped ? p_.b_type : p_.a_type) == Type::kE4m3;
    const bool columns_e4m3 = (kSwapped ? p_.a_type : p_.b_type) == Type::kE4m3;
    if (rows_e4m3 && columns_e4m3) return promote_each_step<Type::kE4m3, Type::kE4m3>(sums);
    if (rows_e4m3) return promote_each_step<Type::kE4m3, Type::kE5m2>(sums);
    if (columns_e4m3) return promote_each_step<Type::kE5m2, Type::kE4m3>(sums);
    promote_each_step<Type::kE5m2, Type::kE5m2>(sums);
  }

 private:
  static constexpr int kTokenScales = kSwapped ? kValues / 2 : kWaves * 2;
  static_assert(!kSwapped || kWeights <= kScaleBlock);

  // What passes through an exchange stays in a register. The compiler would work it out again at each
  // step, between the last sum and the next wgmma, while the tensor cores wait.
  SENNIT_DEVICE static gpu::MatrixDescriptor kept(const void* tile) {
    const uint64_t bits = gpu::MatrixDescriptor::of(tile).bits;
    return {(bits & ~uint64_t{UINT32_MAX}) | gpu::uniform(static_cast<uint32_t>(bits))};
  }

  // The block scales of one step, for this thread's values.
  struct Factors {
    float tokens[kTokenScales];
    float chunks[kChunks];

    SENNIT_DEVICE float at(int wave, int i) const {
      if constexpr (kSwapped) return tokens[i / 4 * 2 + i % 2] * chunks[0];
      return tokens[wave * 2 + i % 4 / 2] * chunks[i / (kChunk / 2)];
    }
  };

  SENNIT_DEVICE void load(Factors& factors) {
    SENNIT_UNROLL
    for (int i = 0; i < kTokenScales; ++i) {
      const int more = kSwapped ? i / 2 * 8 + i % 2 : i / 2 * kWaveRows + i % 2 * 8;
      factors.tokens[i] = shared_.token_scales[ring_.index][first_token_ + more];
    }
    SENNIT_UNROLL
    for (int i = 0; i < kChunks; ++i) factors.chunks[i] = shared_.chunk_scales[scale_ring_.index][i];
    scale_ring_.advance();
  }

  template <Type kRows, Type kColumns>
  SENNIT_DEVICE void multiply(float (&d)[kValues], int wave, bool accumulate) const {
    const auto in_stage = [this](gpu::MatrixDescriptor first) {
      constexpr uint32_t kStageUnits = sizeof(shared_.stages[0]) / 16;
      return gpu::MatrixDescriptor{(first.bits & ~uint64_t{UINT32_MAX}) |
                                   (static_cast<uint32_t>(first.bits) + ring_.index * kStageUnits)};
    };
    const auto rows = in_stage(rows_).plus(wave * kWaveRows * kDepth);
    const auto columns = in_stage(columns_);
    SENNIT_UNROLL
    for (int k = 0; k < kDepth; k += 32)
      gpu::wgmma<kRows, kColumns>(d, rows.plus(k), columns.plus(k), accumulate || k > 0);
  }

  SENNIT_DEVICE void release(uint32_t stage) const {
    __syncwarp();
    if constexpr (kPaired) {
      if (gpu::lane() < 2) operand_pipeline(shared_).release_in_block(stage, gpu::lane());
    } else {
      if (gpu::lane() == 0) operand_pipeline(shared_).release(stage);
    }
  }

  SENNIT_DEVICE static Factors ones() {
    Factors factors;
    SENNIT_UNROLL
    for (float& factor : factors.tokens) factor = 1;
    SENNIT_UNROLL
    for (float& factor : factors.chunks) factor = 1;
    return factors;
  }

  template <Type kRows, Type kColumns>
  SENNIT_DEVICE void start(float (&part)[kValues], int wave) const {
    gpu::pin(part);
    gpu::wgmma_begin();
    multiply<kRows, kColumns>(part, wave, false);
    gpu::wgmma_commit();
  }

  SENNIT_DEVICE static void promote(float (&part)[kValues], const Factors& factors, int wave, Sums& sums) {
    gpu::pin(part);
    SENNIT_UNROLL
    for (int i = 0; i < kValues; ++i) sums[wave][i] = fmaf(part[i], factors.at(wave, i), sums[wave][i]);
    gpu::pin(sums[wave]);
  }

  // The tensor cores keep only about 14 bits of an FP8 sum, so each step's is added up in fp32. They
  // truncate, and on data of one sign a longer run would lose up to a third of the sum.
  template <Type kRows, Type kColumns>
  SENNIT_DEVICE void promote_each_step(Sums& sums) {
    // The rarer types do without the longer code.
    if constexpr (kOverlaps && kRows == Type::kE4m3 && kColumns == Type::kE4m3) {
      Factors factors = ones();
      promote_under_next_step<kRows, kColumns>(sums, factors, steps_);
    } else {
      promote_in_turns<kRows, kColumns>(sums);
    }
  }

  // With registers for two steps' products, one is promoted while the next is multiplied. The compiler
  // lets no wgmma stay in flight round a loop, so steps go in unrolled runs, the longest first.
  template <Type kRows, Type kColumns, int kRun = 8>
  SENNIT_DEVICE void promote_under_next_step(Sums& sums, Factors& factors, int left) {
    SENNIT_NO_UNROLL
    for (; left >= kRun; left -= kRun) {
      float parts[2][kValues];
      operand_pipeline(shared_).wait(ring_);
      start<kRows, kColumns>(parts[0], 0);
      SENNIT_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (p_.recipe == Recipe::kBlock) load(factors);
        const uint32_t stage = ring_.index;
        ring_.advance();
        if (i + 1 < kRun) {
          operand_pipeline(shared_).wait(ring_);
          start<kRows, kColumns>(parts[(i + 1) % 2], 0);
          gpu::wgmma_wait<1>();
        } else {
          gpu::wgmma_wait<0>();
        }
        release(stage);
        promote(parts[i % 2], factors, 0, sums);
      }
    }
    if constexpr (kRun > 1) promote_under_next_step<kRows, kColumns, (kRun > 4 ? 4 : 1)>(sums, factors, left);
  }

  // Otherwise one warpgroup promotes while the other has the tensor cores.
  template <Type kRows, Type kColumns>
  SENNIT_DEVICE void promote_in_turns(Sums& sums) {
    Factors factors = ones();
    float part[kValues];
    bool is_full = false;
    constexpr int kUnrolled = kRows == Type::kE4m3 && kColumns == Type::kE4m3 ? 4 : 1;
    SENNIT_UNROLL_BY(kUnrolled)
    for (int left = steps_; left > 0; --left) {
      if (!is_full) operand_pipeline(shared_).wait(ring_);
      const uint32_t stage = ring_.index;
      if (kAlwaysScales || p_.recipe == Recipe::kBlock) load(factors);
      SENNIT_UNROLL
      for (int wave = 0; wave < kWaves; ++wave) {
        start<kRows, kColumns>(part, wave);
        if (wave == kWaves - 1) ring_.advance();
        gpu::wgmma_wait<0>();
        if (wave == kWaves - 1) {
          release(stage);
          is_full = operand_pipeline(shared_).is_full(ring_);  // under the sums
        }
        promote(part, factors, wave, sums);
      }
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
SENNIT_DEVICE bool add_splits(const Arguments& a, const Split& split, Shared& shared, int warp, Sums& sums) {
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
  const bool owner = warp % a.splits == split.rank;
  SENNIT_UNROLL
  for (int i = 0; i < kQuads * 4; ++i) quad(i / 4)[i % 4] = 0;
  constexpr int kAtOnce = kQuads <= 4   ? 4
                          : kQuads <= 8 ? 2
                                        : 1;  // ranks, so that about 16 loads are in flight
  SENNIT_NO_UNROLL
  for (int first = 0; owner && first < a.splits; first += kAtOnce) {
    constexpr int kBatch = kQuads < 16 ? kQuads : 16;
    SENNIT_UNROLL
    for (int start = 0; start < kQuads; start += kBatch) {
      float4 terms[kAtOnce][kBatch] = {};
      SENNIT_UNROLL
      for (int i = 0; i < kAtOnce * kBatch; ++i) {
        if (first + i / kBatch >= a.splits || start + i % kBatch >= kQuads) continue;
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

}  // namespace sennit::gemm::sm90
