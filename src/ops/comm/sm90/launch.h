#pragma once

#include "ops/comm/launch.h"

namespace sennit::comm {

void launch_sm90_fused(Algorithm algorithm, const pack::LoadedKernel& kernel, const FusedCall& call);
void launch_sm90_sharded(const pack::LoadedKernel& kernel, const ShardedLaunch& launch);

}  // namespace sennit::comm
