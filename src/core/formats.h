// The narrow floating-point formats, on the host. Every conversion rounds to nearest even and keeps NaN.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"

namespace sennit {

// A sign, kExponent bits and kMantissa bits. `kLargest` encodes the largest finite value; what follows
// it is infinity if `kHasInfinity`, and then NaN. With `kSaturates`, overflow gives the largest value.
// Where nothing follows it the format is `fnuz`: its bias is one more, and NaN takes the place of -0.
template <class Bits, int kExponent, int kMantissa, uint32_t kLargest, bool kHasInfinity, bool kSaturates>
struct NarrowFloat {
  static constexpr int kDropped = 23 - kMantissa;  // the low bits of an fp32 that it lacks
  static constexpr uint32_t kSign = 1U << (kExponent + kMantissa);
  static constexpr bool kFnuz = kLargest == kSign - 1;
  static constexpr uint32_t kNan = kFnuz ? kSign : kSign - 1;
  static constexpr uint32_t kOverflow = kSaturates ? kLargest : kLargest + 1;
  // As fp32 bits: the difference of the biases, the least normal value, and the power of two whose
  // last place is this format's least subnormal.
  static constexpr uint32_t kRebias = ((kFnuz ? 127U : 128U) - (1U << (kExponent - 1))) << 23U;
  static constexpr uint32_t kLeastNormal = kRebias + (1U << 23U);
  static constexpr uint32_t kSubnormalBase = kLeastNormal + (uint32_t{kDropped} << 23U);
  static constexpr uint32_t kLargestFloat = (kLargest << kDropped) + kRebias;

  NarrowFloat() = default;

  explicit NarrowFloat(float value) {
    const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7FFFFFFFU;
    uint32_t code = kNan;
    if (kRebias != 0 && magnitude < kLeastNormal) {
      code = bits_as<uint32_t>(bits_as<float>(magnitude) + bits_as<float>(kSubnormalBase)) - kSubnormalBase;
    } else if (magnitude <= 0x7F800000U) {
      const uint32_t below_half = (1U << (kDropped - 1)) - 1;
      code =
          std::min((magnitude - kRebias + below_half + (magnitude >> kDropped & 1U)) >> kDropped, kOverflow);
    }
    const uint32_t sign = kFnuz && code == 0 ? 0 : bits_as<uint32_t>(value) >> 31U;
    bits = static_cast<Bits>(sign * kSign | code);
  }

  explicit operator float() const {
    if constexpr (kRebias == 0) return bits_as<float>(uint32_t{bits} << kDropped);
    if (kFnuz && bits == kNan) return bits_as<float>(0x7FC00000U);
    const uint32_t code = bits & ~kSign;
    uint32_t magnitude = (code << kDropped) + kRebias;
    if (code < 1U << kMantissa) {
      magnitude = bits_as<uint32_t>(bits_as<float>(kSubnormalBase + code) - bits_as<float>(kSubnormalBase));
    } else if (code > kLargest) {
      magnitude = kHasInfinity && code == kLargest + 1 ? 0x7F800000U : 0x7FC00000U;
    }
    return bits_as<float>((bits / kSign) << 31U | magnitude);
  }

  Bits bits;
};

using BFloat16 = NarrowFloat<uint16_t, 8, 7, 0x7F7F, true, false>;
using Float16 = NarrowFloat<uint16_t, 5, 10, 0x7BFF, true, false>;
using E4m3 = NarrowFloat<uint8_t, 4, 3, 0x7E, false, true>;  // saturates, as a GPU's `satfinite` cast does
using E5m2 = NarrowFloat<uint8_t, 5, 2, 0x7B, true, true>;
using E4m3Fnuz = NarrowFloat<uint8_t, 4, 3, 0x7F, false, true>;
using E5m2Fnuz = NarrowFloat<uint8_t, 5, 2, 0x7F, false, true>;

// Of the low four bits.
inline float e2m1_value(unsigned bits) {
  static constexpr float kValues[]{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return kValues[bits % 16];
}

// An element of an array of bf16, fp16 or fp32.
inline float read_wide(const void* array, Type type, int64_t i) {
  if (type == Type::kBFloat16) return static_cast<float>(static_cast<const BFloat16*>(array)[i]);
  if (type == Type::kFloat16) return static_cast<float>(static_cast<const Float16*>(array)[i]);
  return static_cast<const float*>(array)[i];
}

template <class T>
concept Fp8 = sizeof(T) == 1;

}  // namespace sennit
