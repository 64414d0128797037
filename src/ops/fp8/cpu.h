#pragma once

#include <span>

#include "device/cpu/device.h"
#include "ops/fp8/params.h"

namespace sennit::fp8 {

// Each runs a checked call. If it throws, it has written nothing.
void quantize_on_cpu(const QuantizeParams& params, const device::CpuStream& stream, device::CpuIsa isa);
void multiply_on_cpu(std::span<const ProductParams> products, const device::CpuStream& stream,
                     device::CpuIsa isa);

}  // namespace sennit::fp8
