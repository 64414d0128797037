#pragma once

#include "ops/catalog.h"
#include "ops/gemm/sm90/params.h"

namespace sennit::gemm::sm90 {

void launch(const Tiling& tiling, const pack::LoadedKernel& kernel, const GpuCall<GeneralParams>& call);

}  // namespace sennit::gemm::sm90
