// A tile of the Hopper GEMM: where it lies, a block's part of its K, and its scales and bias.
#pragma once

#include "gpu/tile_scheduler.cuh"
#include "gpu/tma.cuh"
#include "ops/gemm/sm90/params.h"
#include "ops/gemm/sm90/scale_reader.cuh"
#include "ops/gemm/values.cuh"

namespace sennit::gemm::sm90 {

using gpu::kLanes;

// How many of `most` tokens from `first` exist. It avoids max(min(x, most), 0), which ptxas 13.0 makes a
// VIMNMX.RELU whose predicate it then misuses.
SENNIT_DEVICE uint32_t tokens_from(const TiledProduct& p, uint32_t first, uint32_t most) {
  const uint32_t end = p.batch_tokens;
  return min(first + most, end) - min(first, end);
}

SENNIT_DEVICE const TensorMap& map_for(const TiledProduct& p, const TokenMaps& maps, uint32_t first,
                                       uint32_t most) {
  return first + most <= p.batch_tokens ? maps.whole : maps.rest;
}

// A map that no tile needs is left empty.
SENNIT_DEVICE void prefetch_maps(const TiledProduct& p, const TokenMaps& maps, int tile_tokens) {
  if (p.batch_tokens >= tile_tokens) gpu::prefetch_map(maps.whole);
  if (p.batch_tokens % tile_tokens != 0) gpu::prefetch_map(maps.rest);
}

// This block's part of K, in steps.
struct Split {
  uint32_t rank;  // in the cluster
  int first_step;
  int end_step;

  SENNIT_DEVICE Split(int k, uint32_t splits) : rank(gpu::cluster_rank()) {
    const uint32_t steps = ceil_div<uint32_t>(k, kDepth);
    first_step = splits == 1 ? 0 : static_cast<int>(steps * rank / splits);
    end_step = static_cast<int>(splits == 1 ? steps : steps * (rank + 1) / splits);
  }
};

// A tile's tokens and weights by their numbers in it. Those past the end of the batch repeat its last.
struct TileLines {
  const TiledProduct& p;
  Tile tile;

  SENNIT_DEVICE int row(uint32_t token) const {
    return min(tile.token + token, p.batch_tokens - 1U) * p.call.batches + tile.batch;
  }
  SENNIT_DEVICE int column(uint32_t weight) const { return min(tile.weight + weight, p.call.n - 1U); }

  SENNIT_DEVICE LineScales token_scales(uint32_t token) const { return p.call.scales_of_row(row(token)); }
  SENNIT_DEVICE LineScales weight_scales(uint32_t weight) const {
    return p.call.scales_of_column(tile.batch, column(weight));
  }

  // Of every kApart-th token from `first`, up to the end of the batch.
  template <int kApart>
  SENNIT_DEVICE ScaleReader scales_of_tokens(int first) const {
    const auto& scales = p.call.scale_a;
    return {token_scales(first), scales.column_stride, scales.row_stride * p.call.batches * kApart,
            ceil_div(p.batch_tokens - static_cast<int>(tile.token) - first, kApart), p.call.format_a};
  }

  // Likewise of weights. Each must have its own block, or all the same.
  template <int kApart>
  SENNIT_DEVICE ScaleReader scales_of_weights(int first) const {
    const auto& scales = p.call.scale_b;
    return {weight_scales(first), scales.row_stride,
            scales.column_stride * (kApart >> p.call.format_b.block.lines_log2),
            ceil_div(p.call.n - static_cast<int>(tile.weight) - first, kApart), p.call.format_b};
  }

  SENNIT_DEVICE float token_term(uint32_t token) const { return row_scale(p.call, row(token)); }
  SENNIT_DEVICE float2 weight_terms(uint32_t weight) const {
    return {column_scale(p.call, tile.batch, column(weight)),
            bias_at(p.call, tile.batch * p.call.n + column(weight))};
  }

  // Four neighbours, from a weight that is a multiple of 4.
  SENNIT_DEVICE void store(ResultWriter& writer, uint32_t token, uint32_t weight, float4 values) const {
    if (tile.token + token < p.batch_tokens) writer.store(row(token), tile.weight + weight, values);
  }
};

// What a tile's sums are multiplied by and added to.
template <int kTokens, int kWeights>
struct alignas(16) TileTerms {
  float token_scales[kTokens];
  float2 weights[kWeights];  // the scale and the bias
};

// Block scales have gone into the sums already.
SENNIT_DEVICE bool needs_terms(const ProductParams& p) {
  return p.recipe != Recipe::kBlock || p.bias != nullptr;
}

}  // namespace sennit::gemm::sm90
