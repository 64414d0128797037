#pragma once

#include "ops/mhc/launch.h"
#include "ops/mhc/portable/plan.h"

namespace sennit::mhc::portable {

// `state` is a barrier state, or null for post. `inputs` is for a fused launch.
Arguments arguments_for(const BoundaryCall& call, void* state, uint32_t inputs = 0);

void launch(const pack::LoadedKernel& kernel, const BoundaryCall& call);
void launch_sum_terms(const pack::LoadedKernel& kernel, const BoundaryCall& call);

}  // namespace sennit::mhc::portable
