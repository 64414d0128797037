// The grouped product's kernel, as the pack layer sees it.
#pragma once

#include "ops/catalog.h"
#include "ops/grouped/params.h"

namespace sennit::grouped {

extern const CatalogOp<GpuCall<GroupedParams>> kOp;

// Those of the grouped product itself, on which the experts are built too.
std::vector<std::string> layout_headers();

pack::Shape shape_of(const GroupedParams& p);

}  // namespace sennit::grouped
