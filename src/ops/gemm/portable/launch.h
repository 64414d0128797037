#pragma once

#include "ops/catalog.h"
#include "ops/gemm/params.h"

namespace sennit::gemm::portable {

// `side` is that of the kernel's tile.
void launch(int side, const pack::LoadedKernel& kernel, const GpuCall<GeneralParams>& call);
void launch_general(int side, const pack::LoadedKernel& kernel, const GpuCall<GeneralParams>& call);

}  // namespace sennit::gemm::portable
