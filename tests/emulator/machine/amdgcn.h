// What Clang gives a kernel for AMD, as host C++. It is included before the kernel's own source.
#pragma once

#include "lane.h"

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __shared__ thread_local  // see shared_memory.h
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __grid_constant__
#define __launch_bounds__(...)
#define address_space(number)  // or the sanitizer would pass over global memory

namespace emulator {

template <class T, class Change>
auto update(T* word, Change change) {
  before_read();
  const auto before = *word;
  *word = change(before);
  if (*word != before) note_change();
  return before;
}

template <class T, class U>
void store(T* word, U value) {
  before_write();
  if (*word != value) note_change();
  *word = value;
}

template <class T, int kCount>
using Registers = T __attribute__((ext_vector_type(kCount)));
using Floats2 = Registers<float, 2>;

#ifdef __gfx942__
inline constexpr Format kFp8 = Format::kE4m3Fnuz;
inline constexpr Format kBf8 = Format::kE5m2Fnuz;
#else
inline constexpr Format kFp8 = Format::kE4m3;
inline constexpr Format kBf8 = Format::kE5m2;
#endif

inline int pack_fp8(Format format, float low, float high, uint32_t old, bool upper) {
  const uint32_t pair = to_fp8(format, low) | uint32_t{to_fp8(format, high)} << 8U;
  return static_cast<int>(upper ? (old & 0xFFFFU) | pair << 16U : (old & 0xFFFF0000U) | pair);
}

inline Floats2 unpack_fp8(Format format, uint32_t word, bool upper) {
  const uint32_t pair = upper ? word >> 16U : word;
  return {from_fp8(format, pair), from_fp8(format, pair >> 8U)};
}

// `modifiers` negate, broadcast or scale. They are not emulated, so they must be 0.
template <class Operand, class Sums>
Sums product(int depth, Format a_format, Format b_format, Operand a, Operand b, Sums sums, int modifiers) {
  if (modifiers != 0) fail("a matrix instruction has a modifier that is not emulated");
  multiply({depth, a_format, b_format, &a, &b, reinterpret_cast<float*>(&sums)});
  return sums;
}

}  // namespace emulator

// Memory is sequentially consistent here, so orders and scopes go unused.
#define __scoped_atomic_load_n(word, order, scope) (emulator::before_read(), *(word))
#define __scoped_atomic_store_n(word, value, order, scope) emulator::store(word, value)
#define __scoped_atomic_exchange_n(word, value, order, scope) \
  emulator::update(word, [given = (value)](auto) { return given; })
#define __scoped_atomic_fetch_add(word, value, order, scope) \
  emulator::update(word, [given = (value)](auto old) { return old + given; })
#define __scoped_atomic_fetch_max(word, value, order, scope) \
  emulator::update(word, [given = (value)](auto old) { return old < given ? given : old; })
#define __scoped_atomic_compare_exchange_n(word, expected, value, ...) \
  (emulator::update(word, [&](auto old) { return old == *(expected) ? (value) : old; }) == *(expected))
#define __builtin_readsteadycounter() (emulator::nanoseconds() / 10)
#define __builtin_trap() emulator::fail("it trapped")

inline uint32_t __builtin_amdgcn_workitem_id_x() { return emulator::position->thread; }
inline uint32_t __builtin_amdgcn_workgroup_id_x() { return emulator::position->block; }
inline uint16_t __builtin_amdgcn_workgroup_size_x() { return emulator::position->threads; }
inline uint32_t __builtin_amdgcn_grid_size_x() {
  return emulator::position->threads * emulator::position->blocks;
}
inline const void* __builtin_amdgcn_kernarg_segment_ptr() { return emulator::position->argument; }

inline void __builtin_amdgcn_fence(int /*order*/, const char* /*scope*/) {}
inline void __builtin_amdgcn_sched_barrier(int /*mask*/) {}
inline void __builtin_amdgcn_s_sleep(int /*length*/) {}
inline void __builtin_amdgcn_s_barrier() { emulator::barrier(); }
inline void __builtin_amdgcn_wave_barrier() { emulator::wave_barrier(); }

inline uint32_t __builtin_amdgcn_ballot_w32(bool vote) { return emulator::ballot(vote); }
inline uint64_t __builtin_amdgcn_ballot_w64(bool vote) { return emulator::ballot(vote); }
inline int __builtin_amdgcn_readfirstlane(int value) { return emulator::read_first_lane(value); }
inline int __builtin_amdgcn_readlane(int value, int lane) { return emulator::read_lane(value, lane); }
inline int __builtin_amdgcn_ds_bpermute(int address, int value) {
  return emulator::read_lane(value, static_cast<uint32_t>(address) / 4);
}

// Selectors 0 to 7 take a byte, 8 to 11 spread the sign of a half, 12 gives zero and the rest 0xFF.
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32U | low;
  uint32_t result = 0;
  for (uint32_t shift = 0; shift < 32; shift += 8) {
    const uint32_t selector = selectors >> shift & 0xFFU;
    const bool ones = selector > 12 || (selector / 4 == 2 && (bytes >> (selector % 4 * 16 + 15) & 1U) != 0);
    result |= (selector < 8 ? bytes >> selector * 8 & 0xFFU : ones ? 0xFFU : 0) << shift;
  }
  return result;
}

namespace emulator {
inline float flushed(float value) { return __builtin_fabsf(value) < 0x1p-126F ? value * 0 : value; }
}  // namespace emulator

inline float __builtin_amdgcn_rcpf(float value) { return emulator::flushed(1 / emulator::flushed(value)); }
inline float __builtin_amdgcn_rsqf(float value) { return 1 / __builtin_sqrt(emulator::flushed(value)); }

// With a NaN among them it is the least of the others.
inline float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (a != a || b != b || c != c) return __builtin_fminf(__builtin_fminf(a, b), c);
  return __builtin_fmaxf(__builtin_fminf(a, b), __builtin_fminf(__builtin_fmaxf(a, b), c));
}

#define __builtin_amdgcn_cvt_pk_fp8_f32(...) emulator::pack_fp8(emulator::kFp8, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) emulator::pack_fp8(emulator::kBf8, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_f32_fp8(...) emulator::unpack_fp8(emulator::kFp8, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_f32_bf8(...) emulator::unpack_fp8(emulator::kBf8, __VA_ARGS__)

// The real compiler has checked each instruction's types and target, in building the pack.
#define EMULATOR_MFMA(name, depth, a_format, b_format)                                                    \
  inline auto __builtin_amdgcn_mfma_f32_##name(auto a, auto b, emulator::Registers<float, 4> c, int cbsz, \
                                               int abid, int blgp) {                                      \
    using namespace emulator;                                                                             \
    return product(depth, a_format, b_format, a, b, c, cbsz | abid | blgp);                               \
  }

#define EMULATOR_WMMA(name, format)                                                                          \
  inline auto __builtin_amdgcn_wmma_f32_##name(bool negate_a, auto a, bool negate_b, auto b, short modify_c, \
                                               emulator::Registers<float, 8> c, bool, bool) {                \
    return emulator::product(32, format, format, a, b, c, negate_a | negate_b | modify_c);                   \
  }

#define EMULATOR_WMMA_FP8(name, depth, a_format, b_format)                                    \
  inline auto __builtin_amdgcn_wmma_f32_##name(auto a, auto b, short modify_c,                \
                                               emulator::Registers<float, 8> c, bool, bool) { \
    using namespace emulator;                                                                 \
    return product(depth, a_format, b_format, a, b, c, modify_c);                             \
  }

#define EMULATOR_EACH_FP8(define, shape, depth) \
  define(shape##_fp8_fp8, depth, kFp8, kFp8);   \
  define(shape##_fp8_bf8, depth, kFp8, kBf8);   \
  define(shape##_bf8_fp8, depth, kBf8, kFp8);   \
  define(shape##_bf8_bf8, depth, kBf8, kBf8)

// Formats 0 and 1 are the two FP8s. With scales that are a literal 0, Clang emits the form that has none.
inline auto __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(auto a, auto b, emulator::Registers<float, 4> c,
                                                             int a_format, int b_format, int /*a_byte*/,
                                                             int a_scale, int /*b_byte*/, int b_scale) {
  using namespace emulator;
  return product(128, a_format == 0 ? kFp8 : kBf8, b_format == 0 ? kFp8 : kBf8, a, b, c,
                 (a_format | b_format) >> 1 | a_scale | b_scale);
}

EMULATOR_MFMA(16x16x16bf16_1k, 16, Format::kBf16, Format::kBf16);
EMULATOR_MFMA(16x16x16f16, 16, Format::kFp16, Format::kFp16);
EMULATOR_MFMA(16x16x32_bf16, 32, Format::kBf16, Format::kBf16);
EMULATOR_MFMA(16x16x32_f16, 32, Format::kFp16, Format::kFp16);
EMULATOR_EACH_FP8(EMULATOR_MFMA, 16x16x32, 32);
EMULATOR_WMMA(16x16x32_bf16, emulator::Format::kBf16);
EMULATOR_WMMA(16x16x32_f16, emulator::Format::kFp16);
EMULATOR_EACH_FP8(EMULATOR_WMMA_FP8, 16x16x64, 64);
EMULATOR_EACH_FP8(EMULATOR_WMMA_FP8, 16x16x128, 128);
