// What the catalog and the launch need of every kernel that is built on product.cuh.
#pragma once

#include <algorithm>

#include "ops/grouped/portable/params.h"
#include "pack/catalog.h"

namespace sennit::grouped::portable {

inline pack::KernelSpec product_kernel(const char* name, const char* source) {
  return {.name = name,
          .source = source,
          .features = {"mma_fp8|mma_bf16|mfma|mfma_fp8|wmma"},
          .targets = {"nvidia", "gfx942", "gfx950", "gfx1250", "gfx1250-strict"},  // gfx90a has no FP8
          .threads = kThreads,
          .suits = pack::always,
          .rule = "any shape"};
}

// The host does not know how the rows fall into groups, so it plans for the most tiles that they can make.
inline int64_t blocks_for(int64_t rows, int64_t groups, int64_t tiles_across, int sm_count) {
  constexpr int64_t kBlocksPerSm = 2;
  return std::min(std::min(rows, rows / kRows + groups) * tiles_across, kBlocksPerSm * sm_count);
}

}  // namespace sennit::grouped::portable
