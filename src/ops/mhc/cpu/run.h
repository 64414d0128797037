#pragma once

#include "device/cpu/device.h"
#include "ops/mhc/params.h"

namespace sennit::mhc {

// How many of the `available` threads a call of at least one token is worth.
int threads_for(const Params& p, int available);

// Runs a checked call of at least one token. If it throws, it has written nothing.
void run_on_cpu(const Params& params, const device::CpuStream& stream, device::CpuIsa isa);

}  // namespace sennit::mhc
