// Chooses how the portable boundary divides a call. No choice changes a bit of the result.
#pragma once

#include <cstddef>

#include "ops/mhc/portable/params.h"

namespace sennit::mhc::portable {

// `inputs` is for a fused launch.
Schedule plan(const Params& p, int sm_count, uint32_t inputs);

// Enough for any plan.
size_t workspace_size(Type type, int64_t tokens, int64_t streams, int64_t hidden);

}  // namespace sennit::mhc::portable
