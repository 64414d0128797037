// The GEMM's kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/gemm/params.h"

namespace sennit::gemm {

extern const CatalogOp<GpuCall<GeneralParams>> kOp;

// The last two are no dimensions, so no tuned row matches such a call: it might change the bits of one that
// is batch-invariant, and was not timed on one that is not plain.
inline pack::Shape shape_of(const GeneralParams& p) {
  return {static_cast<int64_t>(p.recipe),
          int64_t{p.batches} * p.n,
          p.k,
          p.batch_rows(),
          p.batch_invariant,
          is_plain(p) ? 0 : 1};
}

}  // namespace sennit::gemm
