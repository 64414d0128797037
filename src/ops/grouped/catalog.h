// The grouped product's kernel, as the pack layer sees it.
#pragma once

#include "ops/catalog.h"
#include "ops/grouped/params.h"

namespace sennit::grouped {

extern const CatalogOp<GpuCall<GroupedParams>> kOp;

inline pack::Shape shape_of(const GroupedParams& p) { return {p.groups, p.n, p.k, p.m}; }

}  // namespace sennit::grouped
