#pragma once

#include <span>

#include "device/cpu/device.h"
#include "ops/gemm/params.h"

namespace sennit::gemm {

// Runs a checked call. If it throws, it has written nothing.
void run_on_cpu(std::span<const ProductParams> products, const device::CpuStream& stream, device::CpuIsa isa);

}  // namespace sennit::gemm
