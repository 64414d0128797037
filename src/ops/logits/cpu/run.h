#pragma once

#include "device/cpu/device.h"
#include "ops/logits/params.h"

namespace sennit::logits {

void run_on_cpu(const LogitsParams& p, const device::CpuStream& stream);

}  // namespace sennit::logits
