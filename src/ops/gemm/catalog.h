// The GEMM's kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/gemm/params.h"

namespace sennit::gemm {

extern const CatalogOp<GpuCall<ProductParams>> kOp;

// Batch invariance is no dimension, so no tuned row, which might change the bits, matches such a call.
inline pack::Shape shape_of(const ProductParams& p) {
  return {static_cast<int64_t>(p.recipe), p.n, p.k, p.m, p.batch_invariant};
}

}  // namespace sennit::gemm
