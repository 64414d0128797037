// A warp's product of FP8 matrices, in one shape for every GPU: a[16, 128] b[16, 128]^T, on the operands
// and tiles of matrix.cuh.
//
//   sm_89, sm_120   mma.sync on FP8
//   other NVIDIA    mma.sync on fp16, to which FP8 widens exactly. Their FP8 form would widen at each use.
//   gfx942, gfx950  MFMA on FP8, by 32 and by 128 of K
//   gfx1250         WMMA on FP8, by 64 of K, or with SENNIT_WMMA_K128 by the 128 that gfx1250-strict lacks
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/matrix.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 890 && __CUDA_ARCH__ < 1200
#define SENNIT_WIDENS_FP8
#endif

namespace sennit::gpu {

// 16 lines of 128 bytes.
struct Fp8Bytes {
  static constexpr int kSlices = 2;

  // How many lines, and chunks of 16 bytes, a lane's piece lies past its first. They are the same in every
  // lane. Lines come in eights, and the chunks share no bit with Operand::part(0).
#ifdef SENNIT_AMD
  SENNIT_DEVICE static int more_lines(int /*piece*/) { return 0; }
  SENNIT_DEVICE static int more_chunks(int slice, int piece) { return slice * Operand::kParts + piece; }
#else
  SENNIT_DEVICE static int more_lines(int piece) { return 8 * piece; }
  SENNIT_DEVICE static int more_chunks(int slice, int /*piece*/) { return slice * Operand::kParts; }
#endif

  Operand slices[kSlices];
};

// Whether `accumulate` gives true fp32 sums of the values themselves, which may then run over any K.
#if defined(SENNIT_WIDENS_FP8) && __CUDA_ARCH__ >= 890
inline constexpr bool kAccumulatesFp8 = true;
#else
inline constexpr bool kAccumulatesFp8 = false;
#endif

// The first of a lane's values that lies in the same row of a Tile as this one.
SENNIT_DEVICE constexpr int first_in_row(int value) {
#ifdef SENNIT_AMD
  return value;
#else
  return value & 2;
#endif
}

#ifdef SENNIT_WIDENS_FP8

// Two of a word's four values, as fp16. Which two is the same for both types.
template <Type kType>
SENNIT_DEVICE uint32_t widen_fp8(uint32_t word, int half) {
  const uint32_t high_bytes = permute_bytes(word, 0, half == 0 ? 0x1404 : 0x3424);
  if constexpr (kType == kE5m2) return high_bytes;
#if __CUDA_ARCH__ >= 890
  uint32_t pairs[2];  // split here, a word's upper half costs no shift
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, "
      "high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(word));
  return pairs[half];
#else
  // One bit lower, the value is 256 times too small. Only NaN carries into the bit that this frees.
  const uint32_t shifted = high_bytes >> 1U;
  const uint32_t nan = (shifted & 0x3F803F80U) + 0x00800080U;
  return (high_bytes & 0x80008000U) | (shifted & 0x3F803F80U) | (nan & 0x40004000U);
#endif
}

// What the values that widen_fp8 gives must be multiplied by.
template <Type kType>
#if __CUDA_ARCH__ >= 890
inline constexpr float kFp8Unit = 1;
#else
inline constexpr float kFp8Unit = kType == kE4m3 ? 256 : 1;
#endif

// Lines as the instruction takes them. Make them once for all their products.
template <Type kType>
struct Fp8Lines {
  Fp8Lines() = default;

  SENNIT_DEVICE explicit Fp8Lines(const Fp8Bytes& bytes) {
    SENNIT_UNROLL
    for (int i = 0; i < kQuarters * Operand::kPieces * 4; ++i) {
      const int quarter = i / (Operand::kPieces * 4);
      const int piece = i / 4 % Operand::kPieces;
      const uint32_t word = bytes.slices[quarter / 2].pieces[piece][quarter % 2 * 2 + i % 4 / 2];
      quarters[quarter].pieces[piece][i % 4] = widen_fp8<kType>(word, i % 2);
    }
  }

  static constexpr int kQuarters = 2 * Fp8Bytes::kSlices;
  Operand quarters[kQuarters];
};

// Adds one slice's product, in the two types' units.
template <Type kA, Type kB>
SENNIT_DEVICE void accumulate(Tile& sums, const Fp8Lines<kA>& a, const Fp8Lines<kB>& b, int slice) {
  SENNIT_UNROLL
  for (int i = 2 * slice; i < 2 * slice + 2; ++i) multiply_add<fp16>(sums, a.quarters[i], b.quarters[i]);
}

template <Type kA, Type kB>
SENNIT_DEVICE Tile multiply(const Fp8Lines<kA>& a, const Fp8Lines<kB>& b) {
  Tile sums{};
  SENNIT_UNROLL
  for (int slice = 0; slice < Fp8Bytes::kSlices; ++slice) accumulate(sums, a, b, slice);
  SENNIT_UNROLL
  for (float& sum : sums.values) sum *= kFp8Unit<kA> * kFp8Unit<kB>;
  return sums;
}

#else

template <Type kType>
struct Fp8Lines {
  Fp8Lines() = default;
  SENNIT_DEVICE explicit Fp8Lines(const Fp8Bytes& from) : bytes(from) {}

  Fp8Bytes bytes;
};

// An FP8 instruction's sums may be narrower than fp32.
template <Type kA, Type kB>
void accumulate(Tile& sums, const Fp8Lines<kA>& a, const Fp8Lines<kB>& b, int slice) = delete;

// Runs use(a, b) with each type's name in the instruction.
#define SENNIT_BY_TYPES(use, e4m3, e5m2)                     \
  if constexpr (kA == kE4m3 && kB == kE4m3) use(e4m3, e4m3); \
  if constexpr (kA == kE4m3 && kB == kE5m2) use(e4m3, e5m2); \
  if constexpr (kA == kE5m2 && kB == kE4m3) use(e5m2, e4m3); \
  if constexpr (kA == kE5m2 && kB == kE5m2) use(e5m2, e5m2)

#ifndef SENNIT_AMD

// As mma_bf16, with four values in each word and so 32 of K.
template <Type kA, Type kB>
SENNIT_DEVICE void mma_fp8(float* c, const Words& a, uint32_t b0, uint32_t b1) {
#define SENNIT_MMA(a_type, b_type)                                           \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." #a_type "." #b_type           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  SENNIT_BY_TYPES(SENNIT_MMA, e4m3, e5m2);
}

template <Type kA, Type kB>
SENNIT_DEVICE Tile multiply(const Fp8Lines<kA>& a, const Fp8Lines<kB>& b) {
  Tile sums{};
  SENNIT_UNROLL
  for (int i = 0; i < 4 * Fp8Bytes::kSlices; ++i) {
    const Words* x = a.bytes.slices[i / 4].pieces;
    const Words& y = b.bytes.slices[i / 4].pieces[i % 2];
    const int k = i / 2 % 2 * 2;
    mma_fp8<kA, kB>(sums.values + i % 2 * 4, {x[0][k], x[1][k], x[0][k + 1], x[1][k + 1]}, y[k], y[k + 1]);
  }
  return sums;
}

#else

// What one instruction takes of a lane's bytes.
#if defined(__gfx942__)
using Fp8Registers = Registers<int, 2>;
#define SENNIT_FP8_STEP(a_type, b_type)                                                                      \
  c = __builtin_amdgcn_mfma_f32_16x16x32_##a_type##_##b_type(bits_as<int64_t>(x), bits_as<int64_t>(y), c, 0, \
                                                             0, 0)
#elif defined(__gfx950__)
using Fp8Registers = Registers<int, 8>;
// Format 0 is e4m3 and 1 is e5m2. Scales that are literally zero ask for the form that has none.
#define SENNIT_FP8_STEP(a_type, b_type) \
  c = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(x, y, c, kA == kE5m2, kB == kE5m2, 0, 0, 0, 0)
#elif defined(SENNIT_WMMA_K128)
using Fp8Registers = Registers<int, 16>;
#define SENNIT_FP8_STEP(a_type, b_type) \
  c = __builtin_amdgcn_wmma_f32_16x16x128_##a_type##_##b_type(x, y, 0, c, false, false)
#else
using Fp8Registers = Registers<int, 8>;
#define SENNIT_FP8_STEP(a_type, b_type) \
  c = __builtin_amdgcn_wmma_f32_16x16x64_##a_type##_##b_type(x, y, 0, c, false, false)
#endif

template <Type kA, Type kB>
SENNIT_DEVICE Tile multiply(const Fp8Lines<kA>& a, const Fp8Lines<kB>& b) {
  constexpr int kWords = sizeof(Fp8Registers) / 4;
  const auto word = [](const Fp8Bytes& of, int i) {
    return static_cast<int>(of.slices[i / 4 / Operand::kPieces].pieces[i / 4 % Operand::kPieces][i % 4]);
  };
  Registers<float, Tile::kValues> c{};
  SENNIT_UNROLL
  for (int first = 0; first < int{sizeof(Fp8Bytes)} / 4; first += kWords) {
    Fp8Registers x{};
    Fp8Registers y{};
    SENNIT_UNROLL
    for (int i = 0; i < kWords; ++i) x[i] = word(a.bytes, first + i), y[i] = word(b.bytes, first + i);
    SENNIT_BY_TYPES(SENNIT_FP8_STEP, fp8, bf8);
  }
  return bits_as<Tile>(c);
}

#endif
#endif

}  // namespace sennit::gpu
