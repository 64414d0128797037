// The C entry points: check, choose, launch.
#include <sennit/fp8.h>

#include <optional>

#include "core/status.h"
#include "ops/gemm/catalog.h"
#include "ops/gemm/check.h"
#include "ops/gemm/cpu/run.h"

namespace sennit::gemm {
namespace {

void run_on_gpu(device::Device& gpu, void* stream, std::span<const ProductParams> products) {
  std::array<std::optional<Chosen<Call>>, SENNIT_FP8_MAX_PRODUCTS> kernels;
  int sm_count = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    if (products[i].m == 0 || products[i].n == 0) continue;  // it only clears amax
    if (sm_count == 0) sm_count = gpu.sm_count(stream);
    kernels.at(i) = kOp.choose(shape_of(products[i]), gpu, sm_count);
  }
  for (size_t i = 0; i < products.size(); ++i) {
    if (products[i].amax != nullptr) gpu.zero(stream, products[i].amax, sizeof(float));
    if (const auto& kernel = kernels.at(i)) kernel->launch({{gpu, stream, sm_count, products[i]}});
  }
}

void run(const CheckedProducts& products, void* stream) {
  const std::span<const ProductParams> params = products.params();
  if (params.empty()) return;
  if (products.device().device_type == kDLCPU)
    return run_on_cpu(params, device::CpuStream(stream), device::cpu_isa());
  device::Device& gpu = device::gpu(products.device());
  gpu.check();
  run_on_gpu(gpu, stream, params);
}

template <class Args>
sennit_status call(const Args* given) {
  return guarded([=] {
    // The struct's size when it was first shipped, which is where its last field then ended.
    const Args args = read_struct(given, "args", offsetof(Args, amax_out) + sizeof(void*));
    run(CheckedProducts(args), args.stream);
  });
}

}  // namespace
}  // namespace sennit::gemm

sennit_status sennit_fp8_scaled_mm(const sennit_fp8_scaled_mm_args* args) { return sennit::gemm::call(args); }

sennit_status sennit_fp8_scaled_mm_list(const sennit_fp8_scaled_mm_list_args* args) {
  return sennit::gemm::call(args);
}
