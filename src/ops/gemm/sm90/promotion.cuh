// How the Hopper GEMM sums over K. The tensor cores keep only about 14 bits of an FP8 sum. They truncate, and
// on data of one sign a long run would lose up to a third of it. So each group's product starts from zero,
// and is then promoted: scaled, and added in fp32. All tilings do that in order, for the same bits.
#pragma once

#include "gpu/wgmma.cuh"
#include "ops/gemm/sm90/params.h"

namespace sennit::gemm::sm90 {

// e5m2 if either side is, and else e4m3.
SENNIT_DEVICE Type rarer_type(const ProductParams& p) {
  static_assert(Type::kE5m2 > Type::kE4m3);
  return static_cast<Type>(max(static_cast<int>(p.a_type), static_cast<int>(p.b_type)));
}

// Calls use.operator()<kRows, kColumns>() with the types of a wgmma's two sides. Usually both are e4m3.
template <bool kUsual, class Use>
SENNIT_DEVICE void with_types(Type rows, Type columns, Use use) {
  if constexpr (kUsual) {
    use.template operator()<Type::kE4m3, Type::kE4m3>();
  } else {
    if (rows == Type::kE4m3) return use.template operator()<Type::kE4m3, Type::kE5m2>();
    if (columns == Type::kE4m3) return use.template operator()<Type::kE5m2, Type::kE4m3>();
    use.template operator()<Type::kE5m2, Type::kE5m2>();
  }
}

// Starts the product of one of a step's kGroups groups.
template <Type kRows, Type kColumns, int kGroups, int kValues>
SENNIT_DEVICE void start_group(float (&part)[kValues], gpu::MatrixDescriptor rows,
                               gpu::MatrixDescriptor columns, int group) {
  constexpr int kLength = kDepth / kGroups;
  gpu::pin(part);
  gpu::wgmma_begin();
  SENNIT_UNROLL
  for (int k = 0; k < kLength; k += 32)
    gpu::wgmma<kRows, kColumns>(part, rows.plus(group * kLength + k), columns.plus(group * kLength + k),
                                k > 0);
  gpu::wgmma_commit();
}

// factor(i) is that of value i. The first group's sums start from zero.
template <bool kFirst = false, int kValues, class Factor>
SENNIT_DEVICE void promote(float (&part)[kValues], Factor factor, float (&sums)[kValues]) {
  gpu::pin(part);
  SENNIT_UNROLL
  for (int i = 0; i < kValues; ++i) sums[i] = fmaf(part[i], factor(i), kFirst ? 0.0F : sums[i]);
  gpu::pin(sums);
}

// Promotes each group while the next is multiplied, for `left` steps. The compiler lets no wgmma stay in
// flight round a loop, so steps go in unrolled runs, of kRun and then shorter. `stages` has:
//
//   wait()                  waits for the next step, and returns its stage
//   rows(stage), columns(stage)
//   factors(stage, group)   as `promote` takes them. It is called once for each group, in order.
//   release(stage)
template <Type kRows, Type kColumns, int kGroups, int kRun, class Stages, int kValues>
SENNIT_DEVICE void promote_under_next_group(Stages& stages, int left, float (&sums)[kValues]) {
  SENNIT_NO_UNROLL
  for (; left >= kRun; left -= kRun) {
    constexpr int kParts = kRun * kGroups;
    // Short products are over too soon for one to hide another's latency.
    constexpr int kAhead = kGroups > 1 && kValues <= 16 ? 2 : 1;
    float parts[kAhead + 1][kValues];
    uint32_t stage_of[kRun];
    const auto start = [&](int i) {
      if (i % kGroups == 0) stage_of[i / kGroups] = stages.wait();
      const uint32_t stage = stage_of[i / kGroups];
      start_group<kRows, kColumns, kGroups>(parts[i % (kAhead + 1)], stages.rows(stage),
                                            stages.columns(stage), i % kGroups);
    };
    SENNIT_UNROLL
    for (int i = 0; i < kAhead; ++i) start(i);
    // Or ptxas may put the wait for the factors between a lone group's wgmmas, which costs a tenth.
    if constexpr (kParts == 1) __syncwarp();
    SENNIT_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const uint32_t stage = stage_of[i / kGroups];
      const auto factors = stages.factors(stage, i % kGroups);
      if (i + kAhead < kParts) {
        start(i + kAhead);
        gpu::wgmma_wait<kAhead>();
      } else if (i + 1 < kParts) {
        gpu::wgmma_wait<1>();
      } else {
        gpu::wgmma_wait<0>();
      }
      if (i % kGroups == kGroups - 1) stages.release(stage);
      promote(parts[i % (kAhead + 1)], factors, sums);
    }
  }
  if constexpr (kRun > 1)
    promote_under_next_group<kRows, kColumns, kGroups, (kRun > 4 ? 4 : 1)>(stages, left, sums);
}

}  // namespace sennit::gemm::sm90
