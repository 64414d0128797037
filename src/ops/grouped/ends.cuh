// What grouped_mm's kernels do about the ends that the caller gave: unsound ones make the whole output NaN.
#pragma once

#include "gpu/runs.cuh"
#include "ops/grouped/params.h"

namespace sennit::grouped {

// By the whole block.
SENNIT_DEVICE bool has_sound_ends(const GroupedParams& p) {
  bool is_sound = true;
  for (int group = static_cast<int>(threadIdx.x); group < p.groups; group += static_cast<int>(blockDim.x))
    is_sound &= p.ends[group] >= (group > 0 ? p.ends[group - 1] : 0) && p.ends[group] <= p.m;
  return __syncthreads_and(is_sound) != 0;
}

// As much of the run as the output has.
SENNIT_DEVICE void store_sums(const GroupedParams& p, int row, int column, gpu::Run run, bool is_sound) {
  const int64_t first = int64_t{row} * p.n + column;
  SENNIT_UNROLL
  for (float& value : run.values) value = is_sound ? value : __uint_as_float(0x7FC00000U);
  if (p.n % gpu::kRun != 0) return gpu::store_part(p.out, p.out_type, first, run, p.n - column);
  if (column < p.n) gpu::store_run(p.out, p.out_type, first, run);
}

}  // namespace sennit::grouped
