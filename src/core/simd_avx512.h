// simd::Plain's operations in AVX-512F. simd.h says how a kernel is built for them.
#pragma once

#include "core/simd_avx2.h"

#ifdef __x86_64__

#ifdef __clang__
#define SENNIT_BEGIN_AVX512 \
  _Pragma("clang attribute push(__attribute__((target(\"avx512f,fma,f16c\"))), apply_to = function)")
#else
#define SENNIT_BEGIN_AVX512 _Pragma("GCC push_options") _Pragma("GCC target(\"avx512f,fma,f16c\")")
#endif
#define SENNIT_END_AVX512 SENNIT_END_AVX2

SENNIT_BEGIN_AVX512

// The masked intrinsics stand in for plain ones, in which GCC 12 warns of its own undefined operand.
namespace sennit::simd {

struct Avx512 {
  static constexpr int kLanes = 16;
  using Floats = float __attribute__((vector_size(64)));

  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Floats max_magnitude(Floats largest, Floats value) {
    return _mm512_maskz_max_ps(kAll, _mm512_abs_ps(value), largest);
  }

  static float sum(Floats v) { return Avx2::sum(low(v) + high(v)); }
  static float max(Floats v) { return Avx2::max(_mm256_max_ps(low(v), high(v))); }

  static Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(kAll, load_halves(from)); }

  static Floats load(const BFloat16* from) {
    return reinterpret_cast<Floats>(
        reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAll, load_halves(from))) << 16);
  }

  static void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
  static void store(Float16* to, Floats value) { store_halves(to, to_float16(value)); }

  static void store(BFloat16* to, Floats value) {
    store_halves(
        to, _mm512_maskz_cvtepi32_epi16(kAll, reinterpret_cast<__m512i>(round_to_high_half(value) >> 16)));
  }

  template <Fp8 T>
  static void store(T* to, Floats value) {
    Avx2::store(to, low(value));
    Avx2::store(to + Avx2::kLanes, high(value));
  }

  template <class T>
  static Floats round(Floats value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return reinterpret_cast<Floats>(round_to_high_half(value) & 0xFFFF0000U);
    } else if constexpr (std::is_same_v<T, Float16>) {
      return _mm512_maskz_cvtph_ps(kAll, to_float16(value));
    } else {
      return value;
    }
  }

 private:
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr __mmask16 kAll = 0xFFFF;

  static Avx2::Floats low(Floats v) { return __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7); }
  static Avx2::Floats high(Floats v) { return __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15); }
  static __m256i to_float16(Floats value) {
    return _mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT);
  }
  static __m256i load_halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  static void store_halves(void* to, __m256i halves) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), halves);
  }

  // The nearest bf16 in each word's high half. A NaN, whose payload could carry, becomes all ones.
  static Words round_to_high_half(Floats value) {
    const auto bits = reinterpret_cast<Words>(value);
    const auto rounded = reinterpret_cast<__m512i>(bits + 0x7FFFU + (bits >> 16 & 1U));
    const __mmask16 nan = _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
    return reinterpret_cast<Words>(_mm512_mask_mov_epi32(rounded, nan, _mm512_set1_epi32(-1)));
  }
};

}  // namespace sennit::simd

SENNIT_END_AVX512

#endif  // __x86_64__
