#pragma once

#include "ops/comm/launch.h"

namespace sennit::comm {

void launch_sm90_fused(Algorithm algorithm, const pack::LoadedKernel& kernel, const FusedCall& call);

}  // namespace sennit::comm
