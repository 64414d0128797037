#include "ops/grouped/catalog.h"

#include <sennit/fp8.h>

#include "ops/grouped/portable/launch.h"
#include "ops/grouped/sm90/arguments.h"
#include "ops/grouped/sm90/launch.h"

namespace sennit::grouped {
namespace {

using Call = GpuCall<GroupedParams>;

void launch_on_hopper(const pack::LoadedKernel& kernel, const Call& call) {
  const GroupedParams& p = call.params;
  sm90::Arguments a{.product = {}, .call = p};
  a.product.layers[0] = sm90::plain_layer(call.gpu, p.a, p.b, {p.groups, p.n, p.k});
  a.product.layers[1] = sm90::plain_layer(call.gpu, p.a, p.b, {1, p.n, 0});
  a.product.groups = p.groups;
  a.product.blocks = Divisor::of(call.sm_count);
  a.product.streams_weights = p.m <= 1024 ? 1 : 0;
  a.product.early_stages = 1;
  call.gpu.launch(launch_of(kernel, call.stream, &a, call.sm_count, /*pdl=*/true));
}

void launch_portable(const pack::LoadedKernel& kernel, const Call& call) {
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
                        .probes = {{32, 4096, 4096, 1}, {sm90::kMostGroups + 1, 4096, 4096, 1}},
                        .layout_headers = layout_headers()}};
  op.spec.layout_headers.emplace_back("ops/grouped/sm90/arguments.h");
  op.add(sm90::product_kernel("fp8_sm90_grouped", "ops/grouped/sm90/grouped.cu", sm90::kWideRows),
         launch_on_hopper);
  op.add(portable::product_kernel("fp8_portable_grouped", "ops/grouped/portable/grouped.cu"),
         launch_portable);
  return op;
}

}  // namespace

std::vector<std::string> layout_headers() {
  return {"core/divisor.h",           "core/host_device.h",   "core/tensor_map.h",
          "ops/gemm/scales.h",        "ops/grouped/params.h", "ops/grouped/portable/params.h",
          "ops/grouped/sm90/params.h"};
}

pack::Shape shape_of(const GroupedParams& p) {
  return {p.groups, p.n, p.k, p.m, 0, sm90::has_narrow_strides(p.a) && sm90::has_narrow_strides(p.b) ? 0 : 1};
}

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::grouped
