// A warp's product of FP8 matrices over 32 of K alone: a[16, 32] b[16, 32]^T, for scales that change that
// often. It uses the instructions of fp8_matrix.cuh, but gfx950's older MFMA, and half of gfx1250's WMMA.
#pragma once

#include "gpu/fp8_matrix.cuh"

namespace sennit::gpu {

// 16 lines of 32 bytes. A lane holds the same lines and parts as of an Operand, at 8 bytes a part.
struct GroupBytes {
  // Which 16 bytes of its line a piece is of, and which half of those.
  SENNIT_DEVICE static int chunk(int piece) { return Operand::part(piece) % 2; }
  SENNIT_DEVICE static int half(int piece) { return Operand::part(piece) / 2; }

  uint2 pieces[Operand::kPieces];
};

// 64 bytes of each line as two groups. Lanes that are two parts apart trade halves.
SENNIT_DEVICE void split_into_groups(const Operand& bytes, GroupBytes& first, GroupBytes& second) {
#ifdef SENNIT_AMD
  constexpr int kPartner = kLanes / 2;
#else
  constexpr int kPartner = 2;
#endif
  SENNIT_UNROLL
  for (int piece = 0; piece < Operand::kPieces; ++piece) {
    const Words& own = bytes.pieces[piece];
    const bool is_low = GroupBytes::half(piece) == 0;
    const uint32_t x = from_lane_xor(is_low ? own[2] : own[0], kPartner);
    const uint32_t y = from_lane_xor(is_low ? own[3] : own[1], kPartner);
    first.pieces[piece] = {is_low ? own[0] : x, is_low ? own[1] : y};
    second.pieces[piece] = {is_low ? x : own[2], is_low ? y : own[3]};
  }
}

// The first of a lane's values that lies in the same column of a Tile as this one.
SENNIT_DEVICE constexpr int first_in_column([[maybe_unused]] int value) {
#ifdef SENNIT_AMD
  return 0;
#else
  return value & ~2;
#endif
}

#ifdef SENNIT_WIDENS_FP8

// Lines as the instruction takes them. Make them once for all their products.
template <Type kType>
struct GroupLines {
  GroupLines() = default;

  SENNIT_DEVICE explicit GroupLines(const GroupBytes& bytes) {
    SENNIT_UNROLL
    for (int i = 0; i < Operand::kPieces * 4; ++i) {
      const uint2 words = bytes.pieces[i / 4];
      values.pieces[i / 4][i % 4] = widen_fp8<kType>(i % 4 < 2 ? words.x : words.y, i % 2);
    }
  }

  Operand values;
};

template <Type kA, Type kB>
SENNIT_DEVICE Tile multiply(const GroupLines<kA>& a, const GroupLines<kB>& b) {
  Tile sums{};
  multiply_add<fp16>(sums, a.values, b.values);
  SENNIT_UNROLL
  for (float& sum : sums.values) sum *= kFp8Unit<kA> * kFp8Unit<kB>;
  return sums;
}

#else

template <Type kType>
struct GroupLines {
  GroupLines() = default;
  SENNIT_DEVICE explicit GroupLines(const GroupBytes& from) : bytes(from) {}

  GroupBytes bytes;
};

template <Type kA, Type kB>
SENNIT_DEVICE Tile multiply(const GroupLines<kA>& a, const GroupLines<kB>& b) {
  const uint2* x = a.bytes.pieces;
  const uint2* y = b.bytes.pieces;
#ifndef SENNIT_AMD
  Tile sums{};
  SENNIT_UNROLL
  for (int half = 0; half < 2; ++half)
    mma_fp8<kA, kB>(sums.values + half * 4, {x[0].x, x[1].x, x[0].y, x[1].y}, y[half].x, y[half].y);
  return sums;
#else
  Registers<float, Tile::kValues> c{};
#ifdef SENNIT_MATRIX_MFMA
#define SENNIT_FP8_GROUP(a_type, b_type)                                                                    \
  c = __builtin_amdgcn_mfma_f32_16x16x32_##a_type##_##b_type(bits_as<int64_t>(*x), bits_as<int64_t>(*y), c, \
                                                             0, 0, 0)
#else
  const auto padded = [](const uint2* from) {
    return bits_as<Registers<int, 8> >(Vector<uint2, 4>{from[0], from[1], {}, {}});
  };
#define SENNIT_FP8_GROUP(a_type, b_type) \
  c = __builtin_amdgcn_wmma_f32_16x16x64_##a_type##_##b_type(padded(x), padded(y), 0, c, false, false)
#endif
  SENNIT_BY_TYPES(SENNIT_FP8_GROUP, fp8, bf8);
  return bits_as<Tile>(c);
#endif
}

#endif

}  // namespace sennit::gpu
