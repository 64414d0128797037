// What one block of the large GEMM works on.
#pragma once

#include "ops/gemm/sm90/large/shared.cuh"

namespace sennit::gemm::sm90::large {

// Every token by every weight. A pair of blocks counts as one tile.
struct DenseTiles {
  const Arguments& a;
  uint32_t rank;  // in the cluster

  SENNIT_DEVICE uint32_t count() const { return a.product.tiles.count; }

  SENNIT_DEVICE Tile at(uint32_t index) const {
    const auto [token, weight, batch] = gpu::afresh(a.product.tiles).at(index);
    return {(kShare == Share::kWeights ? 2 * token + rank : token) * kTokens,
            (kShare == Share::kTokens ? 2 * weight + rank : weight) * kWeights, batch};
  }
};

// This block's tiles, and its steps in each.
template <class Tiles>
struct Work : Split, gpu::TileScheduler<Tiles> {
  SENNIT_DEVICE explicit Work(const Arguments& a)
      : Split(a.product.call.k, kPaired ? 1 : a.product.splits), gpu::TileScheduler<Tiles>({a, rank}) {}
};

}  // namespace sennit::gemm::sm90::large
