// The weighted sum of each token's terms, for a boundary kernel that takes a plain x.
#include "gpu/pdl.cuh"
#include "gpu/runs.cuh"
#include "ops/mhc/portable/params.h"

namespace sennit::mhc::portable {

using gpu::kRun;

static_assert(kSumColumns == kSumThreads * kRun);

// Of kCount columns. A term whose share is 0 is never read.
template <int kCount>
SENNIT_DEVICE gpu::Run sum_columns(const TermsSum& a, int64_t token, int column) {
  constexpr int kAtOnce = kCount == kRun ? 8 : 1;  // the loads that are in flight
  const float* own_shares = a.shares + token * a.terms;
  const uint16_t* own_values = a.values + token * a.terms * a.hidden + column;
  gpu::Run sums{};
  SENNIT_NO_UNROLL
  for (int first = 0; first < a.terms; first += kAtOnce) {
    float shares[kAtOnce];
    gpu::Words values[kAtOnce];
    SENNIT_UNROLL
    for (int i = 0; i < kAtOnce; ++i) shares[i] = first + i < a.terms ? own_shares[first + i] : 0;
    SENNIT_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const uint16_t* at = own_values + (first + i) * a.hidden;
      values[i] = shares[i] == 0 ? gpu::Words{} : kCount == kRun ? gpu::load(at) : gpu::Words{*at};
    }
    SENNIT_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (shares[i] == 0) continue;
      SENNIT_UNROLL
      for (int j = 0; j < kCount; ++j)
        sums.values[j] = fmaf(shares[i], gpu::bf16_at(values[i], j), sums.values[j]);
    }
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(kSumThreads)
    mhc_portable_sum_terms(const __grid_constant__ TermsSum given) {
  const TermsSum& a = gpu::in_place(given);
  const uint32_t pieces = ceil_div(a.hidden, kSumColumns);
  const int left = static_cast<int>(blockIdx.x % pieces) * kSumColumns;
  const int end = min(left + kSumColumns, a.hidden);
  const int thread = static_cast<int>(threadIdx.x);
  gpu::pdl_sync_if_supported();
  SENNIT_NO_UNROLL
  for (int64_t token = blockIdx.x / pieces; token < a.tokens; token += a.rows) {
    const int64_t row = token * a.hidden;
    if (a.hidden % kRun == 0) {
      if (const int column = left + thread * kRun; column < end)
        gpu::store_run(a.sums, a.type, row + column, sum_columns<kRun>(a, token, column));
      continue;
    }
    SENNIT_NO_UNROLL
    for (int column = left + thread; column < end; column += kSumThreads)
      gpu::store_part(a.sums, a.type, row + column, sum_columns<1>(a, token, column), 1);
  }
}

}  // namespace sennit::mhc::portable
