#pragma once

#include "ops/comm/launch.h"

namespace sennit::comm {

void launch_collective(Algorithm algorithm, const pack::LoadedKernel& kernel, const ExchangeCall& exchange);
void launch_portable_fused(const pack::LoadedKernel& kernel, const FusedCall& call);

void launch_portable_sharded(const pack::LoadedKernel& kernel, const ShardedLaunch& launch);
void launch_idle(const pack::LoadedKernel& kernel, const ShardedLaunch& launch);

// For the kernels of control.cu, which start when the previous kernel has finished.
template <class ControlParams, int kBlocks = 1>
void launch_control(const pack::LoadedKernel& kernel, const GpuCall<ControlParams>& call) {
  call.gpu.launch(launch_of(kernel, call.stream, &call.params, kBlocks, /*pdl=*/false));
}

}  // namespace sennit::comm
