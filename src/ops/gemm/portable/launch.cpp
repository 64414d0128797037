#include "ops/gemm/portable/launch.h"

namespace sennit::gemm::portable {

void launch(int side, const pack::LoadedKernel& kernel, const GpuCall<ProductParams>& call) {
  const ProductParams& p = call.params;
  const int64_t blocks = int64_t{ceil_div(p.m, side)} * ceil_div(p.n, side);
  call.gpu.launch(launch_of(kernel, call.stream, &p, blocks, /*pdl=*/false));
}

}  // namespace sennit::gemm::portable
