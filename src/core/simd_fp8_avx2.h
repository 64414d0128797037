// simd::Avx2, with the FP8 conversions that go by way of fp16, whose high byte is an e5m2.
#pragma once

#include <cmath>

#include "core/fp8_scale.h"
#include "core/simd_avx2.h"

#ifdef __x86_64__

SENNIT_BEGIN_AVX2

// NOLINTBEGIN(portability-simd-intrinsics)
namespace sennit::simd {

struct Avx2Fp8 : Avx2 {
  using Avx2::load;
  using Avx2::store;

  static Floats load(const E5m2* from) { return _mm256_cvtph_ps(_mm_slli_epi16(load_bytes(from), 8)); }

  // With a zero before its exponent, an e4m3 is the fp16 of 1/256 its value.
  static Floats load(const E4m3* from) {
    const __m128i shifted = _mm_slli_epi16(load_bytes(from), 7);
    const __m128i nan_code = _mm_set1_epi16(E4m3::kNan << 7U);
    const __m128i is_nan = _mm_cmpeq_epi16(_mm_and_si128(shifted, nan_code), nan_code);
    return _mm256_cvtph_ps(_mm_or_si128(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted), is_nan)) * 256.0F;
  }

  static Floats load(const E4m3Fnuz* from) {
    const __m128i bytes = load_bytes(from);
    const __m128i halves = _mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(bytes, 7));
    return _mm256_cvtph_ps(_mm_or_si128(halves, is_fnuz_nan(bytes))) * 128.0F;
  }

  // The fp16 of twice its value, but for the last binade, which fp16 lacks: that is halved first.
  static Floats load(const E5m2Fnuz* from) {
    const __m128i bytes = load_bytes(from);
    const __m128i exponent = _mm_set1_epi16(0x7C);
    const __m128i is_last = _mm_cmpeq_epi16(_mm_and_si128(bytes, exponent), exponent);
    const __m128i halves = _mm_slli_epi16(_mm_add_epi16(bytes, _mm_slli_epi16(is_last, 2)), 8);
    const Floats factor =
        _mm256_blendv_ps(splat(0.5F), splat(1.0F), _mm256_castsi256_ps(_mm256_cvtepi16_epi32(is_last)));
    return _mm256_cvtph_ps(_mm_or_si128(halves, is_fnuz_nan(bytes))) * factor;
  }

  // Adding a number whose last place is the result's does the rounding, so the step to fp16 is exact.
  static void store(E5m2* to, Floats value) {
    const Floats sign = _mm256_and_ps(value, splat(-0.0F));
    const Floats magnitude = _mm256_min_ps(_mm256_xor_ps(value, sign), splat(fp8_largest(Type::kE5m2)));
    const Floats binade = _mm256_and_ps(magnitude, splat(INFINITY));
    const Floats large =
        _mm256_max_ps(binade, splat(bits_as<float>(E5m2::kLeastNormal))) * float{1 << E5m2::kDropped};
    const Floats nan = _mm256_andnot_ps(splat(-0.0F), _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    const Floats rounded = _mm256_or_ps((magnitude + large) - large, _mm256_or_ps(sign, nan));
    const __m128i bytes = _mm_srli_epi16(_mm256_cvtps_ph(rounded, _MM_FROUND_TO_NEAREST_INT), 8);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(bytes, bytes));
  }

 private:
  static __m128i is_fnuz_nan(__m128i bytes) { return _mm_cmpeq_epi16(bytes, _mm_set1_epi16(-128)); }

  static __m128i load_bytes(const void* from) {
    return _mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
  }
};

}  // namespace sennit::simd
// NOLINTEND(portability-simd-intrinsics)

SENNIT_END_AVX2

#endif  // __x86_64__
