#pragma once

#include "device/cpu/device.h"
#include "ops/quantize/params.h"

namespace sennit::quantize {

// Runs a checked call. If it throws, it has written nothing.
void run_on_cpu(const QuantizeParams& params, const device::CpuStream& stream, device::CpuIsa isa);

}  // namespace sennit::quantize
