// A warp's weights, which go from memory straight to its registers: no other warp has a use for them.
#pragma once

#include "gpu/fp8_group.cuh"
#include "gpu/memory.cuh"
#include "ops/grouped/portable/params.h"

namespace sennit::grouped::portable {

using gemm::kGroup;

inline constexpr int kStep = kScaleBlock;  // of K
inline constexpr int kGroups = kStep / kGroup;
inline constexpr int kPieces = gpu::Operand::kPieces;

// Where a lane's piece starts among a group's 32 values.
SENNIT_DEVICE int start_of(int piece) {
  return gpu::GroupBytes::chunk(piece) * 16 + gpu::GroupBytes::half(piece) * 8;
}

// This lane's share of one step of 16 lines. Each takes the line of each piece, and zeros follow the end of
// K.
using PieceLines = const uint8_t* [kPieces];

class Fp8Step {
 public:
  SENNIT_DEVICE void load(const PieceLines& lines, int first, int k) {
    SENNIT_UNROLL
    for (int i = 0; i < gpu::Fp8Bytes::kSlices * kPieces; ++i) {
      const int piece = i % kPieces;
      const int at = first + (i / kPieces * gpu::Operand::kParts + gpu::Operand::part(piece)) * 16;
      bytes_.slices[i / kPieces].pieces[piece] = at < k ? gpu::load(lines[piece] + at) : gpu::Words{};
    }
  }

  // By the whole warp.
  SENNIT_DEVICE gpu::GroupBytes group(int index) const {
    gpu::GroupBytes pair[2];
    gpu::split_into_groups(bytes_.slices[index / 2], pair[0], pair[1]);
    return pair[index % 2];
  }

 private:
  gpu::Fp8Bytes bytes_;
};

// The codes become e4m3 as they are, and their scales apply in fp32, so no exponent is ever rounded.
class Mxfp4Step {
 public:
  SENNIT_DEVICE void load(const PieceLines& lines, int first, int k) {
    SENNIT_UNROLL
    for (int i = 0; i < kGroups * kPieces; ++i) {
      const int at = first + i / kPieces * kGroup + start_of(i % kPieces);
      codes_[i] = at < k ? *reinterpret_cast<const uint32_t*>(lines[i % kPieces] + at / 2) : 0;
    }
  }

  SENNIT_DEVICE gpu::GroupBytes group(int index) const {
    gpu::GroupBytes bytes;
    SENNIT_UNROLL
    for (int piece = 0; piece < kPieces; ++piece)
      bytes.pieces[piece] = gpu::e2m1_to_e4m3(codes_[index * kPieces + piece]);
    return bytes;
  }

 private:
  uint32_t codes_[kGroups * kPieces];
};

}  // namespace sennit::grouped::portable
