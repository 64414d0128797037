// The backward pass's kernels. Each launch is an op of its own to the pack layer.
#pragma once

#include "ops/mhc_backward/launch.h"

namespace sennit::mhc::backward {

extern const CatalogOp<StageCall> kSumsOp;
extern const CatalogOp<StageCall> kFactorsOp;
extern const CatalogOp<StageCall> kRowsOp;
extern const CatalogOp<GpuCall<Totals>> kTotalsOp;

// Whether the Hopper kernels take a shape. Any whole number of slices will do, so these are more shapes than
// the forward kernel takes.
bool suits_sm90(Type type, int64_t streams, int64_t hidden);

}  // namespace sennit::mhc::backward
