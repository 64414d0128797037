// The C entry point: check, choose, launch.
#include <sennit/fp8.h>

#include "core/status.h"
#include "ops/grouped/catalog.h"
#include "ops/grouped/check.h"
#include "ops/grouped/cpu/run.h"

namespace sennit::grouped {
namespace {

void run(const sennit_fp8_grouped_mm_args& args) {
  const auto [where, params] = check_product(args);
  if (params.out == nullptr) return;
  if (where.device_type == kDLCPU)
    return run_on_cpu(params, device::CpuStream(args.stream), device::cpu_isa());
  kOp.run(shape_of(params), device::gpu(where), args.stream, params);
}

}  // namespace
}  // namespace sennit::grouped

sennit_status sennit_fp8_grouped_mm(const sennit_fp8_grouped_mm_args* args) {
  using namespace sennit;
  // The struct's size when it was first shipped, which is where its last field then ended.
  constexpr size_t kFirstSize = offsetof(sennit_fp8_grouped_mm_args, out) + sizeof(void*);
  return guarded([=] { grouped::run(read_struct(args, "args", kFirstSize)); });
}
