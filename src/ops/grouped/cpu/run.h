#pragma once

#include "device/cpu/device.h"
#include "ops/gemm/params.h"
#include "ops/grouped/params.h"

namespace sennit::grouped {

// If it throws, it has written nothing.
void run_on_cpu(const GroupedParams& params, const device::CpuStream& stream, device::CpuIsa isa);

// The rows from `first` up to `end`, by one group's b, as a GEMM. It reads no `ends`.
gemm::ProductParams product_of(const GroupedParams& p, int group, int first, int end);

}  // namespace sennit::grouped
