// simd::Plain's operations in AVX2, FMA and F16C. simd.h says how a kernel is built for them.
#pragma once

#include "core/simd.h"

#ifdef __x86_64__

#include <immintrin.h>

#ifdef __clang__
#define SENNIT_BEGIN_AVX2 \
  _Pragma("clang attribute push(__attribute__((target(\"avx2,fma,f16c\"))), apply_to = function)")
#define SENNIT_END_AVX2 _Pragma("clang attribute pop")
#else
#define SENNIT_BEGIN_AVX2 _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,fma,f16c\")")
#define SENNIT_END_AVX2 _Pragma("GCC pop_options")
#endif

SENNIT_BEGIN_AVX2

// NOLINTBEGIN(portability-simd-intrinsics)
namespace sennit::simd {

struct Avx2 {
  static constexpr int kLanes = 8;
  using Floats = float __attribute__((vector_size(32)));

  static Floats splat(float value) { return _mm256_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  // vmaxps returns its second operand if either is a NaN.
  static Floats max_magnitude(Floats largest, Floats value) {
    return _mm256_max_ps(magnitude(value), largest);
  }

  static float sum(Floats v) { return Plain::sum(_mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1)); }

  static float max(Floats v) {
    return Plain::max(_mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1)));
  }

  static Floats load(const float* from) { return _mm256_loadu_ps(from); }
  static Floats load(const Float16* from) { return _mm256_cvtph_ps(load_halves(from)); }

  static Floats load(const BFloat16* from) {
    return reinterpret_cast<Floats>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from)), 16));
  }

  static void store(float* to, Floats value) { _mm256_storeu_ps(to, value); }
  static void store(Float16* to, Floats value) { store_halves(to, to_float16(value)); }
  static void store(BFloat16* to, Floats value) { store_halves(to, narrow(round_to_high_half(value) >> 16)); }

  template <Fp8 T>
  static void store(T* to, Floats value) {
    constexpr uint32_t kBelowHalf = (1U << (T::kDropped - 1)) - 1;
    const Floats clamped = _mm256_min_ps(magnitude(value), splat(bits_as<float>(T::kLargestFloat)));
    const auto bits = reinterpret_cast<Words>(clamped);
    const Words normal = (bits - T::kRebias + kBelowHalf + (bits >> T::kDropped & 1U)) >> T::kDropped;
    const Words subnormal =
        reinterpret_cast<Words>(clamped + bits_as<float>(T::kSubnormalBase)) - T::kSubnormalBase;
    const Words code = clamped < bits_as<float>(T::kLeastNormal) ? subnormal : normal;
    Words bytes = (reinterpret_cast<Words>(value) >> 24 & T::kSign) | code;
    if constexpr (T::kFnuz) bytes &= ~(reinterpret_cast<Words>(code == 0) | is_nan(value));
    const __m128i halves = narrow(bytes | (is_nan(value) & T::kNan));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
  }

  template <class T>
  static Floats round(Floats value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return reinterpret_cast<Floats>(round_to_high_half(value) & 0xFFFF0000U);
    } else if constexpr (std::is_same_v<T, Float16>) {
      return _mm256_cvtph_ps(to_float16(value));
    } else {
      static_assert(std::is_same_v<T, float>);
      return value;
    }
  }

 private:
  using Words = uint32_t __attribute__((vector_size(32)));

  static Floats magnitude(Floats value) { return _mm256_andnot_ps(splat(-0.0F), value); }
  static Words is_nan(Floats value) {
    return reinterpret_cast<Words>(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
  }
  static __m128i to_float16(Floats value) { return _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
  static __m128i load_halves(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
  static void store_halves(void* to, __m128i halves) { _mm_storeu_si128(static_cast<__m128i*>(to), halves); }

  // The nearest bf16 in each word's high half. A NaN, whose payload could carry, becomes all ones.
  static Words round_to_high_half(Floats value) {
    const auto bits = reinterpret_cast<Words>(value);
    return (bits + 0x7FFFU + (bits >> 16 & 1U)) | is_nan(value);
  }

  static __m128i narrow(Words words) {
    const auto all = reinterpret_cast<__m256i>(words);
    return _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  }
};

}  // namespace sennit::simd
// NOLINTEND(portability-simd-intrinsics)

SENNIT_END_AVX2

#endif  // __x86_64__
