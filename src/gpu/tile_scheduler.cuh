// Which tiles of a matrix a block works on, and in what order.
#pragma once

#include "gpu/lanes.cuh"

#if __CUDA_ARCH__ >= 900
#include <cuda/ptx>
#endif

namespace sennit::gpu {

// Counted in tiles.
struct TilePlace {
  uint32_t row;
  uint32_t column;
};

// Tiles are numbered down a band of rows before across it, so that the operands of a wave fit in L2.
SENNIT_DEVICE TilePlace place_in_bands(uint32_t index, uint32_t rows, uint32_t columns, uint32_t band) {
  const uint32_t band_tiles = band * columns;
  const uint32_t first = index / band_tiles * band;
  const uint32_t height = min(band, rows - first);
  return {first + index % band_tiles % height, index % band_tiles / height};
}

#if __CUDA_ARCH__ >= 900

SENNIT_DEVICE uint32_t cluster_index() { return cuda::ptx::get_sreg_clusterid_x(); }
SENNIT_DEVICE uint32_t cluster_count() { return cuda::ptx::get_sreg_nclusterid_x(); }

// For a persistent kernel on sm_90: each cluster takes every so-manyth tile, and each role walks them alone.
// `Tiles` has count() and at(index), which gives a struct of 32-bit words. If they read device memory,
// as a grouped GEMM's do, count() first waits for the previous kernel.
template <class Tiles>
class TileScheduler {
 public:
  using Tile = decltype(static_cast<const Tiles*>(nullptr)->at(0));

  SENNIT_DEVICE explicit TileScheduler(const Tiles& tiles) : tiles_(tiles) {}

  template <class Body>
  SENNIT_DEVICE void for_each_tile(Body body) const {
    const uint32_t count = tiles_.count();
    for (uint32_t i = cluster_index(); i < count; i += cluster_count()) body(tiles_.at(i));
  }

  // The same for a whole warp. Its lanes find 32 tiles at once, so that no division comes between two.
  template <class Body>
  SENNIT_DEVICE void for_each_tile_as_warp(Body body) const {
    const uint32_t count = tiles_.count();
    const uint32_t step = cluster_count();
    Tile own{};
    for (uint32_t i = cluster_index(), turn = 0; i < count; i += step, turn = (turn + 1) % kLanes) {
      if (turn == 0) own = tiles_.at(min(i + lane() * step, count - 1));
      body(tile_of_lane(own, turn));
    }
  }

  // For a prefetch, which may come before the previous kernel has finished: any answer must be harmless.
  SENNIT_DEVICE Tile likely_first_tile() const { return tiles_.at(cluster_index()); }

 private:
  SENNIT_DEVICE static Tile tile_of_lane(const Tile& own, uint32_t source) {
    struct Parts {
      uint32_t words[sizeof(Tile) / 4];
    } parts = bits_as<Parts>(own);
    SENNIT_UNROLL
    for (uint32_t& word : parts.words) word = from_lane(word, source);
    return bits_as<Tile>(parts);
  }

  Tiles tiles_;
};

#endif

}  // namespace sennit::gpu
