// What one block of the Hopper GEMM works on.
#pragma once

#include "gpu/tile_scheduler.cuh"
#include "ops/gemm/sm90/shared.cuh"

namespace sennit::gemm::sm90 {

// Where a tile starts.
struct Tile {
  uint32_t token;
  uint32_t weight;
};

// Every token by every weight. A pair of blocks counts as one tile.
struct DenseTiles {
  const Arguments& a;
  uint32_t rank;  // in the cluster

  SENNIT_DEVICE uint32_t count() const { return static_cast<uint32_t>(a.token_tiles) * a.weight_tiles; }

  SENNIT_DEVICE Tile at(uint32_t index) const {
    const auto [token, weight] = gpu::place_in_bands(index, a.token_tiles, a.weight_tiles, a.band);
    return {(kShare == Share::kWeights ? 2 * token + rank : token) * kTokens,
            (kShare == Share::kTokens ? 2 * weight + rank : weight) * kWeights};
  }
};

// This block's part of K, in steps.
struct Split {
  uint32_t rank;
  int first_step;
  int end_step;

  SENNIT_DEVICE explicit Split(const Arguments& a) : rank(gpu::cluster_rank()) {
    const uint32_t steps = ceil_div<uint32_t>(a.call.k, kDepth);
    first_step = kPaired ? 0 : static_cast<int>(steps * rank / a.splits);
    end_step = static_cast<int>(kPaired ? steps : steps * (rank + 1) / a.splits);
  }
};

// This block's tiles, and its steps in each.
template <class Tiles>
struct Work : Split, gpu::TileScheduler<Tiles> {
  SENNIT_DEVICE explicit Work(const Arguments& a) : Split(a), gpu::TileScheduler<Tiles>({a, rank}) {}
};

}  // namespace sennit::gemm::sm90
