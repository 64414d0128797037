// The order of the Hopper GEMM's tiles: down a band of tokens before across it, so that a wave's operands fit
// in L2. It is that of gpu::place_in_bands, with the divisors worked out by the host.
#pragma once

#include "core/divisor.h"

namespace sennit::gemm::sm90 {

// Where a tile starts.
struct Tile {
  uint32_t token;
  uint32_t weight;
  uint32_t batch;
};

struct TileOrder {
  static constexpr uint32_t kBand = 8;

  uint32_t count;        // of all batches
  uint32_t token_tiles;  // a pair of blocks counts as one tile
  Divisor weight_tiles;  // of one batch
  Divisor band_tiles;
  Divisor last_band;  // the token tiles after the last whole band

  static constexpr TileOrder of(uint32_t token_tiles, uint32_t weight_tiles, uint32_t batches) {
    const uint32_t columns = weight_tiles * batches;
    return {token_tiles * columns, token_tiles, Divisor::of(weight_tiles),
            Divisor::of((token_tiles < kBand ? token_tiles : kBand) * columns),
            Divisor::of(token_tiles % kBand)};
  }

  // Counted in tiles.
  [[nodiscard]] SENNIT_INLINE constexpr Tile at(uint32_t index) const {
    if (count == weight_tiles.value) return {0, index, 0};
    const uint32_t band = band_tiles.into(index);
    const uint32_t rest = index - band * band_tiles.value;
    const bool is_whole = band < token_tiles / kBand;
    const uint32_t column = is_whole ? rest / kBand : last_band.into(rest);
    const uint32_t batch = weight_tiles.into(column);
    return {band * kBand + rest - column * (is_whole ? kBand : last_band.value),
            column - batch * weight_tiles.value, batch};
  }
};

}  // namespace sennit::gemm::sm90
