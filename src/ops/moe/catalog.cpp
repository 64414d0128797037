#include "ops/moe/catalog.h"

#include <sennit/moe.h>

#include "ops/grouped/portable/launch.h"

namespace sennit::moe {
namespace {

namespace portable = grouped::portable;

// blocks(call) may be 0.
Description<Call> describe(const char* name, const char* kernel_name, int64_t (*blocks)(const Call&)) {
  Description<Call> op{{.name = name,
                        .dimensions = {{.name = "experts", .least = 0, .most = SENNIT_MOE_MAX_EXPERTS},
                                       {.name = "hidden"},
                                       {.name = "width"},
                                       {.name = "tokens", .most = SENNIT_MOE_MAX_TOKENS, .batch = true}},
                        .probes = {{32, 4096, 2048, 1}},
                        .layout_headers = portable::layout_headers()}};
  op.spec.layout_headers.insert(op.spec.layout_headers.end(), {"core/strided.h", "ops/common/ids.h",
                                                               "ops/quantize/params.h", "ops/moe/params.h"});
  op.add(portable::product_kernel(kernel_name, "ops/moe/portable/experts.cu"),
         [blocks](const pack::LoadedKernel& kernel, const Call& call) {
           if (const int64_t count = blocks(call); count > 0)
             call.gpu.launch(launch_of(kernel, call.stream, &call.params, count, /*pdl=*/false));
         });
  return op;
}

int64_t product_blocks(const Call& call, int64_t tiles_across) {
  return portable::blocks_for(call.params.slots(), call.params.groups(), tiles_across, call.sm_count);
}

Description<Call> describe_sort() {
  return describe("moe.sort", "moe_portable_sort",
                  [](const Call& call) -> int64_t { return call.params.groups() + call.params.tokens; });
}

Description<Call> describe_gate_up() {
  return describe("moe.gate_up", "moe_portable_gate_up", [](const Call& call) {
    return product_blocks(call, ceil_div<int64_t>(call.params.cast_h.columns, portable::kHalf));
  });
}

Description<Call> describe_down() {
  return describe("moe.down", "moe_portable_down", [](const Call& call) {
    return product_blocks(call, ceil_div(call.params.hidden, portable::kColumns));
  });
}

}  // namespace

const CatalogOp<Call> kSortOp(describe_sort);
const CatalogOp<Call> kGateUpOp(describe_gate_up);
const CatalogOp<Call> kDownOp(describe_down);

}  // namespace sennit::moe
