#pragma once

#include "ops/gemm/call.h"

namespace sennit::gemm::portable {

// `side` is that of the kernel's tile.
void launch(int side, const pack::LoadedKernel& kernel, const Call& call);

}  // namespace sennit::gemm::portable
