// The tilings of the portable GEMM. gemm.cu explains the scheme.
#pragma once

#include "ops/gemm/params.h"

namespace sennit::gemm::portable {

inline constexpr int kLargeSide = kScaleBlock;  // so a tile has one scale of b at each step
inline constexpr int kLargeStages = 2;  // they fill gfx942's shared memory, and two blocks fit in an H100's
inline constexpr int kLargeSharedBytes = kLargeStages * 2 * kLargeSide * kScaleBlock;

inline constexpr int kSmallSide = 16;
inline constexpr int kSmallThreads = 256;

}  // namespace sennit::gemm::portable
