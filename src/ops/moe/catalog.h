// The experts' three launches, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/moe/params.h"

namespace sennit::moe {

using Call = GpuCall<ExpertsParams>;

extern const CatalogOp<Call> kSortOp;
extern const CatalogOp<Call> kGateUpOp;
extern const CatalogOp<Call> kDownOp;

inline pack::Shape shape_of(const ExpertsParams& p) {
  return {p.experts, p.hidden, p.routed.width, p.tokens};
}

}  // namespace sennit::moe
