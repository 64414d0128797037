// The tile of the portable grouped product. product.cuh explains the scheme.
#pragma once

#include "ops/grouped/params.h"

namespace sennit::grouped::portable {

inline constexpr int kThreads = 256;
inline constexpr int kRows = 64;
inline constexpr int kHalf = kScaleBlock;  // columns: as many as share a scale in the cast after a SwiGLU
inline constexpr int kColumns = 2 * kHalf;

}  // namespace sennit::grouped::portable
