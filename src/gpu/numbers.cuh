// Element types and their conversions, all to nearest even.
#pragma once

#include "gpu/lanes.cuh"

#ifndef SENNIT_AMD
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>
#endif

namespace sennit::gpu {

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

#ifdef SENNIT_AMD
using bf16 = __bf16;
using fp16 = _Float16;
#else
using bf16 = __nv_bfloat16;
using fp16 = __half;
#endif
using fp32 = float;

// Consecutive elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
  SENNIT_DEVICE T& operator[](int i) { return values[i]; }
  SENNIT_DEVICE const T& operator[](int i) const { return values[i]; }
};

// 16 bytes, most often eight bf16.
using Words = Vector<uint32_t, 4>;

#ifdef SENNIT_AMD

SENNIT_DEVICE uint32_t pack_bf16(float low, float high) {
  return bits_as<uint32_t>(Vector<bf16, 2>{static_cast<bf16>(low), static_cast<bf16>(high)});
}
SENNIT_DEVICE uint32_t pack_fp16(float low, float high) {
  return bits_as<uint32_t>(Vector<fp16, 2>{static_cast<fp16>(low), static_cast<fp16>(high)});
}
SENNIT_DEVICE float low_fp16(uint32_t pair) { return bits_as<Vector<fp16, 2>>(pair)[0]; }
SENNIT_DEVICE float high_fp16(uint32_t pair) { return bits_as<Vector<fp16, 2>>(pair)[1]; }

// Within 1 ulp. Subnormals count as zero.
SENNIT_DEVICE float reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

// Each of the selector's four low digits, from 0 to 7, names a byte of `low` and then `high`.
SENNIT_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t pairs = (selector | selector << 8U) & 0x00FF00FFU;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4U) & 0x07070707U);
}

#else

SENNIT_DEVICE uint32_t pack_bf16(float low, float high) {
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}
SENNIT_DEVICE uint32_t pack_fp16(float low, float high) {
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}
SENNIT_DEVICE float low_fp16(uint32_t pair) { return __low2float(bits_as<__half2>(pair)); }
SENNIT_DEVICE float high_fp16(uint32_t pair) { return __high2float(bits_as<__half2>(pair)); }

SENNIT_DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

SENNIT_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

#endif

SENNIT_DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16U); }
SENNIT_DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }
SENNIT_DEVICE float bf16_at(const Words& words, int i) {
  return i % 2 == 0 ? low_bf16(words[i / 2]) : high_bf16(words[i / 2]);
}

template <class T>
SENNIT_DEVICE float value_at(const Words& words, int i) {
  if constexpr (kSame<T, bf16>)
    return bf16_at(words, i);
  else if constexpr (kSame<T, fp32>)
    return __uint_as_float(words[i]);
  else
    return i % 2 == 0 ? low_fp16(words[i / 2]) : high_fp16(words[i / 2]);
}

// An element of an array of bf16, fp16 or fp32.
SENNIT_DEVICE float read_wide(const void* array, Type type, int64_t i) {
  if (type == Type::kBFloat16) return static_cast<const bf16*>(array)[i];
  if (type == Type::kFloat16) return static_cast<const fp16*>(array)[i];
  return static_cast<const float*>(array)[i];
}

// Of 16 bytes of T, skipping NaNs.
template <class T = bf16>
SENNIT_DEVICE float largest_magnitude(const Words& words) {
  const auto larger = [](const Words& of, int i) {
    return fmaxf(fabsf(value_at<T>(of, i)), fabsf(value_at<T>(of, i + 1)));
  };
  if constexpr (kSame<T, fp32>) {
    return fmaxf(larger(words, 0), larger(words, 2));
  } else {
#ifdef SENNIT_AMD
    return fmaxf(fmaxf(larger(words, 0), larger(words, 2)), fmaxf(larger(words, 4), larger(words, 6)));
#else
    using Pair = std::conditional_t<kSame<T, bf16>, __nv_bfloat162, __half2>;
    const auto pair = [&](int i) { return __habs2(bits_as<Pair>(words[i])); };
    return larger({bits_as<uint32_t>(__hmax2(__hmax2(pair(0), pair(1)), __hmax2(pair(2), pair(3))))}, 0);
#endif
  }
}

}  // namespace sennit::gpu
