#pragma once

#include "device/cpu/device.h"
#include "ops/route/params.h"

namespace sennit::route {

void run_on_cpu(const RouteParams& params, const device::CpuStream& stream);

}  // namespace sennit::route
