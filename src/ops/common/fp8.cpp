#include "ops/common/fp8.h"

#include <sennit/fp8.h>

#include "core/fp8_scale.h"
#include "core/status.h"
#include "device/device.h"
#include "pack/targets.h"

namespace sennit::fp8 {
namespace {

Type in_other_kind(Type type) {
  if (is_fnuz(type)) return is_e4m3(type) ? Type::kE4m3 : Type::kE5m2;
  return is_e4m3(type) ? Type::kE4m3Fnuz : Type::kE5m2Fnuz;
}

}  // namespace

bool uses_fnuz(DLDevice device) {
  return bits_as<int32_t>(device.device_type) == kDLROCM &&
         pack::uses_fnuz(device::gpu(device).properties().target);
}

Type expect_own_kind(const Argument& tensor, std::initializer_list<Type> allowed) {
  const Type type = tensor.expect_type(allowed);
  const DLDevice device = tensor.device();
  if (type_bytes(type) > 1 || type == Type::kE2m1Pair || bits_as<int32_t>(device.device_type) == kDLCPU)
    return type;
  if (is_fnuz(type) == uses_fnuz(device)) return type;
  fail(SENNIT_INVALID_TYPE, "{}: expected {}, the kind of FP8 that {} has, got {}", tensor.name(),
       type_name(in_other_kind(type)), device_name(device), type_name(type));
}

void expect_scale_if_fp8(Type x, const DLTensor* scale) {
  if ((type_bytes(x) == 1) == (scale != nullptr)) return;
  fail(SENNIT_INVALID_TYPE, "x: expected FP8 with its scale, or a wider type with none, got {} with {}",
       type_name(x), scale == nullptr ? "no scale" : "a scale");
}

void expect_one_value(const Argument& tensor) {
  if (tensor.elements() == 1) return;
  fail(SENNIT_INVALID_VALUE, "{}: expected one value, got shape {}", tensor.name(),
       dims_text(tensor.shape()));
}

Type expect_fp8(const Argument& tensor) {
  return expect_own_kind(tensor, {Type::kE4m3, Type::kE5m2, Type::kE4m3Fnuz, Type::kE5m2Fnuz});
}

Type expect_e4m3(const Argument& tensor) { return expect_own_kind(tensor, {Type::kE4m3, Type::kE4m3Fnuz}); }

}  // namespace sennit::fp8

sennit_status sennit_fp8_e4m3_type(DLDevice device, DLDataType* type) {
  using namespace sennit;
  return guarded([=] { required(type, "type") = fp8::uses_fnuz(device) ? kE4m3Fnuz : kE4m3; });
}
