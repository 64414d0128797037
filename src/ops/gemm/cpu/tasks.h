// What one thread does at a time, and the memory that it needs for it.
// It also holds every ordinary header that the kernels use; core/simd.h says why.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/simd.h"
#include "ops/gemm/params.h"

namespace sennit::gemm::cpu {

inline constexpr int kPatchRows = 64;  // of the result; they share each conversion of b
inline constexpr int kPatchColumns = 96;
inline constexpr int kStripColumns = 12;  // a panel of this many stays in L1
inline constexpr int kTileRows = 4;       // a tile's 12 sums and 4 operands fill AVX2's 16 registers
inline constexpr int kTileColumns = 3;
inline constexpr int kPanelDepth = 4 * kScaleBlock;

// Part of a row of a or a column of b, padded with zeros to whole vectors. Its size is not a power of
// two, which spreads the lines over the cache's sets.
struct alignas(64) Line {
  float values[kPanelDepth];
  float scales[kPanelDepth / kGroup];
};

struct Scratch {
  Line a[kPatchRows];
  Line b[kStripColumns];
  float sums[kPatchRows][kPatchColumns];
};

// Where a patch of the result starts.
struct Corner {
  int batch;
  int row;  // among the batch's
  int column;
};

// Returns the bits of the patch's amax, if that is wanted.
uint32_t multiply_patch_plain(const ProductParams& p, Corner corner, Scratch& scratch);
uint32_t multiply_patch_avx2(const ProductParams& p, Corner corner, Scratch& scratch);

}  // namespace sennit::gemm::cpu
