#include "ops/grouped/catalog.h"

#include <sennit/fp8.h>

#include "ops/grouped/portable/launch.h"

namespace sennit::grouped {
namespace {

using Call = GpuCall<GroupedParams>;

void launch(const pack::LoadedKernel& kernel, const Call& call) {
  const GroupedParams& p = call.params;
  // The rows past the last group are one more.
  const int64_t blocks =
      portable::blocks_for(p.m, p.groups + 1, ceil_div(p.n, portable::kColumns), call.sm_count);
  call.gpu.launch(launch_of(kernel, call.stream, &p, blocks, /*pdl=*/false));
}

Description<Call> describe() {
  Description<Call> op{{.name = "fp8.grouped_mm",
                        .dimensions = {{.name = "groups", .least = 0, .most = SENNIT_FP8_MAX_SIZE},
                                       {.name = "n", .most = SENNIT_FP8_MAX_SIZE},
                                       {.name = "k", .least = 0, .most = SENNIT_FP8_MAX_SIZE},
                                       {.name = "m", .most = SENNIT_FP8_MAX_SIZE, .batch = true}},
                        .probes = {{32, 4096, 4096, 1}},
                        .layout_headers = portable::layout_headers()}};
  op.add(portable::product_kernel("fp8_portable_grouped", "ops/grouped/portable/grouped.cu"), launch);
  return op;
}

}  // namespace

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::grouped
