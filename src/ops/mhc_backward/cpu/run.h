#pragma once

#include "device/cpu/device.h"
#include "ops/mhc_backward/params.h"

namespace sennit::mhc::backward {

// Runs a checked call of at least one token. If it throws, it has written nothing.
void run_on_cpu(const Gradients& gradients, const device::CpuStream& stream, device::CpuIsa isa);

}  // namespace sennit::mhc::backward
