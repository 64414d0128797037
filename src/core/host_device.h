// For headers that both the host compiler and the GPU compilers read.
#pragma once

#include <stdint.h>  // NOLINT(modernize-deprecated-headers): device-only builds have no C++ library

#if defined(__CUDACC__) || defined(__HIP__)
#define SENNIT_INLINE __attribute__((host, device, always_inline)) inline
#define SENNIT_UNROLL _Pragma("unroll")
#define SENNIT_NO_UNROLL _Pragma("unroll 1")
#else
#define SENNIT_INLINE inline
#define SENNIT_UNROLL
#define SENNIT_NO_UNROLL
#endif

namespace sennit {

template <class T>
SENNIT_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
SENNIT_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

template <class To, class From>
SENNIT_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// Element types, as kernels are told them.
enum class Type : int32_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kE4m3,
  kE5m2,
  kE8m0,
  kInt32,
  kE4m3Fnuz,
  kE5m2Fnuz,
  kInt64,
  kE2m1Pair  // two values of MXFP4 in a uint8, the first in its low half
};

}  // namespace sennit
