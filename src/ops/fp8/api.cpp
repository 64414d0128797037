// The C entry points: check, choose, launch.
#include <sennit/fp8.h>

#include <optional>

#include "ops/fp8/check.h"
#include "ops/fp8/cpu.h"
#include "ops/fp8/launch.h"

namespace sennit::fp8 {
namespace {

// Each struct's size when it was first shipped, which is where its last field then ended.
sennit_fp8_quantize_args read_args(const sennit_fp8_quantize_args* given) {
  return read_struct(given, "args", offsetof(sennit_fp8_quantize_args, scale) + sizeof(void*));
}

template <class ProductArgs>
ProductArgs read_args(const ProductArgs* given) {
  return read_struct(given, "args", offsetof(ProductArgs, amax_out) + sizeof(void*));
}

device::Device& healthy_gpu(DLDevice where) {
  device::Device& gpu = device::gpu(where);
  gpu.check();
  return gpu;
}

void cast(const sennit_fp8_quantize_args& args) {
  const auto [where, params] = check_cast(args);
  if (params.scale.data == nullptr) return;  // no scale, so no value either
  if (where.device_type == kDLCPU) {
    return quantize_on_cpu(params, device::CpuStream(args.stream), device::cpu_isa());
  }
  quantize_on_gpu(healthy_gpu(where), args.stream, params);
}

void multiply(const CheckedProducts& products, void* stream) {
  const std::span<const ProductParams> params = products.params();
  if (params.empty()) return;
  if (products.device().device_type == kDLCPU) {
    return multiply_on_cpu(params, device::CpuStream(stream), device::cpu_isa());
  }
  device::Device& gpu = healthy_gpu(products.device());
  std::array<std::optional<GpuProduct>, SENNIT_FP8_MAX_PRODUCTS> prepared;
  for (size_t i = 0; i < params.size(); ++i) prepared.at(i).emplace(gpu, stream, params[i]);
  for (const std::optional<GpuProduct>& product : prepared) {
    if (product) product->run();
  }
}

template <class ProductArgs>
sennit_status multiply(const ProductArgs* given) {
  return guarded([=] {
    const ProductArgs args = read_args(given);
    multiply(CheckedProducts(args), args.stream);
  });
}

}  // namespace
}  // namespace sennit::fp8

sennit_status sennit_fp8_e4m3_type(DLDevice device, DLDataType* type) {
  using namespace sennit;
  return guarded([=] { required(type, "type") = fp8::uses_fnuz(device) ? kE4m3Fnuz : kE4m3; });
}

sennit_status sennit_fp8_quantize(const sennit_fp8_quantize_args* args) {
  return sennit::guarded([=] { sennit::fp8::cast(sennit::fp8::read_args(args)); });
}

sennit_status sennit_fp8_quantize_workspace_size(const sennit_fp8_quantize_args* args, size_t* bytes) {
  using namespace sennit;
  return guarded([=] { required(bytes, "bytes") = fp8::workspace_needed(fp8::read_args(args)); });
}

sennit_status sennit_fp8_scaled_mm(const sennit_fp8_scaled_mm_args* args) {
  return sennit::fp8::multiply(args);
}

sennit_status sennit_fp8_scaled_mm_list(const sennit_fp8_scaled_mm_list_args* args) {
  return sennit::fp8::multiply(args);
}
