#pragma once

#include "ops/catalog.h"
#include "ops/gemm/params.h"

namespace sennit::gemm::portable {

// `side` is that of the kernel's tile.
void launch(int side, const pack::LoadedKernel& kernel, const GpuCall<ProductParams>& call);

}  // namespace sennit::gemm::portable
