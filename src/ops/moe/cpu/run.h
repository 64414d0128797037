#pragma once

#include "device/cpu/device.h"
#include "ops/moe/params.h"

namespace sennit::moe {

// If it throws, it has written only the workspace.
void run_on_cpu(const ExpertsParams& params, const device::CpuStream& stream, device::CpuIsa isa);

}  // namespace sennit::moe
