// The C entry point: check, choose, launch.
#include <sennit/moe.h>

#include "core/status.h"
#include "ops/route/catalog.h"
#include "ops/route/check.h"
#include "ops/route/cpu/run.h"

namespace sennit::route {
namespace {

void run(const sennit_moe_route_args& args) {
  const auto [where, params] = check_route(args);
  if (params.tokens == 0) return;
  if (where.device_type == kDLCPU) return run_on_cpu(params, device::CpuStream(args.stream));
  kOp.run(shape_of(params), device::gpu(where), args.stream, params);
}

}  // namespace
}  // namespace sennit::route

sennit_status sennit_moe_route(const sennit_moe_route_args* args) {
  using namespace sennit;
  // The struct's size when it was first shipped, which is where its last field then ended.
  constexpr size_t kFirstSize = offsetof(sennit_moe_route_args, shares) + sizeof(void*);
  return guarded([=] { route::run(read_struct(args, "args", kFirstSize)); });
}
