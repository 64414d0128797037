// The C entry points: check, choose, launch.
#include <sennit/moe.h>

#include "core/status.h"
#include "ops/moe/catalog.h"
#include "ops/moe/check.h"
#include "ops/moe/cpu/run.h"

namespace sennit::moe {
namespace {

// The struct's size when it was first shipped, which is where its last field then ended.
sennit_moe_experts_args read_args(const sennit_moe_experts_args* given) {
  return read_struct(given, "args", offsetof(sennit_moe_experts_args, out) + sizeof(void*));
}

void run_on_gpu(const ExpertsParams& params, device::Device& gpu, void* stream) {
  gpu.check();
  const int sm_count = gpu.sm_count(stream);
  const pack::Shape shape = shape_of(params);
  const auto choose = [&](const auto& op) { return op.choose(shape, gpu, sm_count); };
  const Call call{{gpu, stream, sm_count, params}, choose(kSortOp), choose(kSumOp)};
  choose(kProductsOp).launch(call);
}

void run(const sennit_moe_experts_args& args) {
  const auto [where, params] = check_experts(args);
  if (params.tokens == 0) return;
  if (where.device_type == kDLCPU)
    return run_on_cpu(params, device::CpuStream(args.stream), device::cpu_isa());
  run_on_gpu(params, device::gpu(where), args.stream);
}

}  // namespace
}  // namespace sennit::moe

sennit_status sennit_moe_experts(const sennit_moe_experts_args* args) {
  return sennit::guarded([=] { sennit::moe::run(sennit::moe::read_args(args)); });
}

sennit_status sennit_moe_experts_workspace_size(const sennit_moe_experts_args* args, size_t* bytes) {
  using namespace sennit;
  return guarded([=] { required(bytes, "bytes") = moe::workspace_needed(moe::read_args(args)); });
}
