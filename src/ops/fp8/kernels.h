// The FP8 kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/fp8/params.h"

namespace sennit::fp8 {

// KernelSpec::variant is one of these, or for a Hopper product an index into sm90::kTilings.
enum Variant : int { kPortableCast = -1, kSm90Cast = -2, kPortableLarge = -3, kPortableSmall = -4 };

pack::OpSpec describe_cast();
pack::OpSpec describe_product();

inline pack::Shape shape_of(const QuantizeParams& p) {
  return {static_cast<int64_t>(p.type), static_cast<int64_t>(p.block), p.columns, p.rows};
}

// Batch invariance is no dimension, so no tuned row, which might change the bits, matches such a call.
inline pack::Shape shape_of(const ProductParams& p) {
  return {static_cast<int64_t>(p.recipe), p.n, p.k, p.m, p.batch_invariant};
}

}  // namespace sennit::fp8
