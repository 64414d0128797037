#include "ops/gemm/portable/launch.h"

namespace sennit::gemm::portable {

void launch(int side, const pack::LoadedKernel& kernel, const Call& call) {
  const ProductParams& p = call.params;
  const int64_t tiles = int64_t{p.batches} * ceil_div(p.batch_rows(), side) * ceil_div(p.n, side);
  call.cast_first();
  call.gpu.launch(launch_of(kernel, call.stream, &p, tiles, /*pdl=*/false));
}

}  // namespace sennit::gemm::portable
