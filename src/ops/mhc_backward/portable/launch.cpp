#include "ops/mhc_backward/portable/launch.h"

namespace sennit::mhc::backward {

void launch_portable_sums(const pack::LoadedKernel& kernel, const StageCall& call) {
  Arguments& a = call.progress.arguments;
  a.whole_sums = 0;
  a.slices = call.progress.portable_slices;
  call.launch(kernel, int64_t{a.slices} * ceil_div(a.gradients.call.tokens, kTileTokens));
}

void launch_factors(const pack::LoadedKernel& kernel, const StageCall& call) {
  call.launch(kernel, ceil_div(call.progress.arguments.gradients.call.tokens, kFactorsTokens));
}

void launch_portable_rows(const pack::LoadedKernel& kernel, const StageCall& call) {
  const PortableRows roles(call.progress.arguments);
  call.launch(kernel, roles.fn_blocks + roles.norm_blocks + roles.token_blocks);
}

void launch_totals(const pack::LoadedKernel& kernel, const GpuCall<Totals>& call) {
  int64_t blocks = 0;
  for (const Total& total : call.params.totals) blocks += total.blocks();
  if (blocks != 0) call.gpu.launch(launch_of(kernel, call.stream, &call.params, blocks, /*pdl=*/false));
}

}  // namespace sennit::mhc::backward
