// The work on a token's row: its cast before a product, and the sum of its slots after the last.
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/runs.cuh"
#include "ops/moe/params.h"

namespace sennit::moe {

using gpu::kRun;
using gpu::Run;

// By all lanes, of which neighbours hold a group. It gives the bytes and the scales that quantize does.
SENNIT_DEVICE void cast_run(const quantize::QuantizeParams& p, int row, int column, const Run& run,
                            bool exists) {
  float amax = 0;
  SENNIT_UNROLL
  for (const float value : run.values) amax = fmaxf(amax, exists ? fabsf(value) : 0);
  const bool is_fine = p.block == quantize::Block::k1x32;
  amax = is_fine ? gpu::lanes_max<gemm::kGroup / kRun>(amax) : gpu::lanes_max<kScaleBlock / kRun>(amax);
  if (!exists) return;
  const int group = is_fine ? column / gemm::kGroup : column / kScaleBlock;
  const float factor =
      emit_scale(p, row, group, amax, column == group * (is_fine ? gemm::kGroup : kScaleBlock));
  const auto pair = [&](int i) {
    return gpu::pack_e4m3(run.values[i] * factor, run.values[i + 1] * factor) & 0xFFFFU;
  };
  gpu::store(p.q + row * p.columns + column,
             gpu::Vector<uint32_t, 2>{pair(0) | pair(2) << 16U, pair(4) | pair(6) << 16U});
}

// How many of the token's slots are not skipped.
SENNIT_DEVICE uint32_t live_slots(const ExpertsParams& p, int token) {
  uint32_t count = 0;
  SENNIT_NO_UNROLL
  for (int place = 0; place < p.token_slots(); ++place) count += p.group_at(token, place) != kSkipped ? 1 : 0;
  return count;
}

// One run of the token's output, in the order of its slots. A skipped slot's result is never read.
SENNIT_DEVICE void sum_slots(const ExpertsParams& p, int token, int column) {
  Run sums{};
  SENNIT_NO_UNROLL
  for (int place = 0; place < p.token_slots(); ++place) {
    if (p.group_at(token, place) == kSkipped) continue;
    const int64_t slot = token * p.token_slots() + place;
    const Run result = gpu::load_run(p.results, Type::kBFloat16, slot * p.hidden + column);
    const float share = p.share_at(token, place);
    SENNIT_UNROLL
    for (int i = 0; i < kRun; ++i) sums.values[i] = fmaf(share, result.values[i], sums.values[i]);
  }
  gpu::store_run(p.out, p.out_type, int64_t{token} * p.hidden + column, sums);
}

}  // namespace sennit::moe
