// The C entry points: check, choose, launch. The kernels are the cast's and the GEMM's.
#include <sennit/fp8.h>

#include "core/status.h"
#include "ops/gemm/catalog.h"
#include "ops/gemm/cpu/run.h"
#include "ops/linear/check.h"
#include "ops/quantize/catalog.h"
#include "ops/quantize/cpu/run.h"

namespace sennit::linear {
namespace {

// The struct's size when it was first shipped, which is where its last field then ended.
sennit_fp8_linear_args read_args(const sennit_fp8_linear_args* given) {
  return read_struct(given, "args", offsetof(sennit_fp8_linear_args, out) + sizeof(void*));
}

void run_on_cpu(const CheckedLayer& layer, const device::CpuStream& stream) {
  if (layer.cast) quantize::run_on_cpu(*layer.cast, stream, device::cpu_isa());
  gemm::run_on_cpu({&layer.product, 1}, stream, device::cpu_isa());
}

void run_on_gpu(const CheckedLayer& layer, void* stream) {
  device::Device& gpu = device::gpu(layer.device);
  gpu.check();
  const int sm_count = gpu.sm_count(stream);
  std::optional<gemm::PendingCast> cast;
  if (layer.cast)
    cast.emplace(*layer.cast, quantize::kOp.choose(quantize::shape_of(*layer.cast), gpu, sm_count));
  gemm::kOp.choose(gemm::shape_of(layer.product), gpu, sm_count)
      .launch({{gpu, stream, sm_count, layer.product}, cast ? &*cast : nullptr});
}

void run(const sennit_fp8_linear_args& args) {
  const CheckedLayer layer = check_layer(args);
  if (layer.product.out == nullptr) return;
  if (layer.device.device_type == kDLCPU) return run_on_cpu(layer, device::CpuStream(args.stream));
  run_on_gpu(layer, args.stream);
}

}  // namespace
}  // namespace sennit::linear

sennit_status sennit_fp8_linear(const sennit_fp8_linear_args* args) {
  return sennit::guarded([=] { sennit::linear::run(sennit::linear::read_args(args)); });
}

sennit_status sennit_fp8_linear_workspace_size(const sennit_fp8_linear_args* args, size_t* bytes) {
  using namespace sennit;
  return guarded([=] { required(bytes, "bytes") = linear::workspace_needed(linear::read_args(args)); });
}
