// The GEMM's kernels, as the pack layer sees them.
#pragma once

#include "ops/gemm/call.h"

namespace sennit::gemm {

extern const CatalogOp<Call> kOp;

// Batches count as more columns. The last two values are no dimensions. The first of them keeps tuned rows
// from a batch-invariant call, whose bits they might change.
inline pack::Shape shape_of(const ProductParams& p) {
  return {static_cast<int64_t>(p.recipe) + static_cast<int64_t>(grain_of(p)),
          int64_t{p.batches} * p.n,
          p.k,
          p.batch_rows(),
          p.batch_invariant,
          p.batches - 1};
}

}  // namespace sennit::gemm
