#pragma once

#include "ops/catalog.h"
#include "ops/quantize/params.h"

namespace sennit::quantize::portable {

// For a call with a scale to write. Hopper's build of the kernel takes part in PDL.
void launch(bool pdl, const pack::LoadedKernel& kernel, const GpuCall<QuantizeParams>& call);

}  // namespace sennit::quantize::portable
