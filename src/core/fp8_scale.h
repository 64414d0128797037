// How a group's largest magnitude becomes its FP8 scale. Every back end casts with these.
//
// A value is cast as fp8(value * (1 / scale)), to nearest even and saturating, with a correctly
// rounded division. `amax` skips NaNs, as fmaxf does: a NaN becomes a NaN byte and spares its group.
#pragma once

#include "core/host_device.h"

namespace sennit {

// The side of a block that shares a scale.
inline constexpr int kScaleBlock = 128;

// A smaller amax counts as this, the least power of two whose scale is a normal number in every FP8 type.
inline constexpr float kSmallestAmax = 0x1p-110F;
inline constexpr float kDeepGemmSmallestAmax = 1e-4F;

// FP8 is of two kinds, OCP's and `fnuz`, and each has an e4m3 and an e5m2. A GPU has one kind.
SENNIT_INLINE constexpr bool is_e4m3(Type type) { return type == Type::kE4m3 || type == Type::kE4m3Fnuz; }
SENNIT_INLINE constexpr bool is_fnuz(Type type) { return type == Type::kE4m3Fnuz || type == Type::kE5m2Fnuz; }

SENNIT_INLINE constexpr float fp8_largest(Type type) {
  if (!is_e4m3(type)) return 57344.0F;
  return is_fnuz(type) ? 240.0F : 448.0F;
}

SENNIT_INLINE float fp8_scale(float amax, Type type, float smallest = kSmallestAmax) {
  return (amax > smallest ? amax : smallest) / fp8_largest(type);
}

// The biased exponent of the least power of two that is at least `scale`: its UE8M0 byte.
SENNIT_INLINE uint32_t ue8m0_ceil(float scale) { return (bits_as<uint32_t>(scale) + 0x7FFFFFU) >> 23U; }

SENNIT_INLINE float ue8m0_value(uint32_t byte) { return bits_as<float>(byte << 23U); }

}  // namespace sennit
