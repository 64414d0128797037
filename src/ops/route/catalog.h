// The routing's kernel, as the pack layer sees it.
#pragma once

#include "ops/catalog.h"
#include "ops/route/params.h"

namespace sennit::route {

extern const CatalogOp<GpuCall<RouteParams>> kOp;

inline pack::Shape shape_of(const RouteParams& p) { return {p.experts, p.tokens}; }

}  // namespace sennit::route
