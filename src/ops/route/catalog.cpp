#include "ops/route/catalog.h"

#include <sennit/moe.h>

namespace sennit::route {
namespace {

using Call = GpuCall<RouteParams>;

void launch(const pack::LoadedKernel& kernel, const Call& call) {
  call.gpu.launch(launch_of(kernel, call.stream, &call.params, call.params.tokens, /*pdl=*/true));
}

Description<Call> describe() {
  Description<Call> op{{.name = "moe.route",
                        .dimensions = {{.name = "experts", .most = kMostExperts},
                                       {.name = "tokens", .most = SENNIT_MOE_MAX_TOKENS, .batch = true}},
                        .probes = {{256, 1}},
                        .layout_headers = {"core/host_device.h", "ops/common/ids.h", "ops/route/params.h"}}};
  op.add({.name = "moe_portable_route",
          .source = "ops/route/portable/route.cu",
          .threads = kThreads,
          .suits = pack::always,
          .rule = "any shape"},
         launch);
  return op;
}

}  // namespace

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::route
