#include "ops/quantize/catalog.h"

#include <fmt/format.h>
#include <sennit/fp8.h>

#include "ops/quantize/portable/launch.h"
#include "ops/quantize/portable/params.h"

namespace sennit::quantize {
namespace {

using Call = GpuCall<QuantizeParams>;

enum Column : size_t { kType, kBlock, kColumns, kRows };

pack::KernelSpec cast_kernel(int64_t type, bool hopper) {
  const std::string name = fmt::format("fp8_{}_cast_{}", hopper ? "sm90" : "portable", kTypeLabels.at(type));
  pack::KernelSpec kernel{
      .name = name,
      .source = "ops/quantize/portable/cast.cu",
      .defines = {fmt::format("SENNIT_TYPE={}", kTypeLabels.at(type)), "SENNIT_NAME=" + name},
      .threads = portable::kThreads,
      .accepts =
          [=](const pack::Shape& shape) {
            return shape[kType] == type && (!hopper || shape[kColumns] % portable::kRun == 0);
          },
      .suits = pack::always,
      .rule = hopper ? "columns in multiples of 16" : "any shape"};
  if (hopper) {
    kernel.defines.emplace_back("SENNIT_HOPPER");
    kernel.features = {"fp8_convert", "pdl"};
    kernel.targets = {"sm_90a"};
  }
  return kernel;
}

Description<Call> describe() {
  Description<Call> op{
      {.name = "fp8.quantize",
       .dimensions = {{.name = "dtype", .labels = {kTypeLabels.begin(), kTypeLabels.end()}},
                      {.name = "block", .labels = {"tensor", "row", "1x32", "1x128", "128x128"}},
                      {.name = "columns", .least = 0, .most = SENNIT_FP8_MAX_SIZE},
                      {.name = "rows", .least = 0, .most = SENNIT_FP8_MAX_SIZE, .batch = true}},
       .layout_headers = {"core/host_device.h", "core/strided.h", "ops/quantize/params.h",
                          "ops/quantize/portable/params.h"}}};
  op.spec.is_main = true;
  for (int64_t type = 0; type < std::ssize(kTypeLabels); ++type) {
    for (const bool hopper : {true, false}) {
      op.add(cast_kernel(type, hopper), std::bind_front(portable::launch, /*pdl=*/hopper));
      op.spec.probes.push_back({type, 0, hopper ? 128 : 100, 1});
    }
  }
  return op;
}

}  // namespace

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::quantize
