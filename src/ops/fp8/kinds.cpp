#include "ops/fp8/kinds.h"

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
  if (type_bytes(type) > 1 || bits_as<int32_t>(device.device_type) == kDLCPU) return type;
  if (is_fnuz(type) == uses_fnuz(device)) return type;
  fail(SENNIT_INVALID_TYPE, "{}: expected {}, the kind of FP8 that {} has, got {}", tensor.name(),
       type_name(in_other_kind(type)), device_name(device), type_name(type));
}

}  // namespace sennit::fp8
