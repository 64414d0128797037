#include "ops/gemm/portable/launch.h"

namespace sennit::gemm::portable {
namespace {

int64_t tiles(int side, const GeneralParams& p) {
  return int64_t{p.batches} * ceil_div(p.batch_rows(), side) * ceil_div(p.n, side);
}

}  // namespace

void launch(int side, const pack::LoadedKernel& kernel, const GpuCall<GeneralParams>& call) {
  const ProductParams& base = call.params;
  call.gpu.launch(launch_of(kernel, call.stream, &base, tiles(side, call.params), /*pdl=*/false));
}

void launch_general(int side, const pack::LoadedKernel& kernel, const GpuCall<GeneralParams>& call) {
  call.gpu.launch(launch_of(kernel, call.stream, &call.params, tiles(side, call.params), /*pdl=*/false));
}

}  // namespace sennit::gemm::portable
