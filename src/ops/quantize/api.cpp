// The C entry points: check, choose, launch.
#include <sennit/fp8.h>

#include "core/status.h"
#include "ops/quantize/catalog.h"
#include "ops/quantize/check.h"
#include "ops/quantize/cpu/run.h"

namespace sennit::quantize {
namespace {

// The struct's size when it was first shipped, which is where its last field then ended.
sennit_fp8_quantize_args read_args(const sennit_fp8_quantize_args* given) {
  return read_struct(given, "args", offsetof(sennit_fp8_quantize_args, scale) + sizeof(void*));
}

void run(const sennit_fp8_quantize_args& args) {
  const auto [where, params] = check_cast(args);
  if (params.scale.data == nullptr) return;  // no scale, so no value either
  if (where.device_type == kDLCPU)
    return run_on_cpu(params, device::CpuStream(args.stream), device::cpu_isa());
  kOp.run(shape_of(params), device::gpu(where), args.stream, params);
}

}  // namespace
}  // namespace sennit::quantize

sennit_status sennit_fp8_quantize(const sennit_fp8_quantize_args* args) {
  return sennit::guarded([=] { sennit::quantize::run(sennit::quantize::read_args(args)); });
}

sennit_status sennit_fp8_quantize_workspace_size(const sennit_fp8_quantize_args* args, size_t* bytes) {
  using namespace sennit;
  return guarded([=] { required(bytes, "bytes") = quantize::workspace_needed(quantize::read_args(args)); });
}
