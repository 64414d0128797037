// What the Hopper GEMM's two kernels are both told. large/gemm.cuh and swapped/gemm.cu explain their schemes.
//
// `tokens` are the rows of a and `weights` the columns of b. A step is 128 of K. A group is the part of a
// step that is multiplied from zero and then scaled and added in fp32: all of it, or 32 of K.
#pragma once

#include "core/tensor_map.h"
#include "ops/gemm/params.h"
#include "ops/gemm/sm90/tile_order.h"

namespace sennit::gemm::sm90 {

inline constexpr int kDepth = kScaleBlock;  // of K in one step
inline constexpr int kMaxSplits = 8;        // the largest cluster that every Hopper runs

// TMA can fill a tile's rows past the end of a matrix, but where many blocks have such rows a product takes
// up to half as long again. So the last tokens have a map of their own, whose tile is as short as they are.
struct TokenMaps {
  TensorMap whole;
  TensorMap rest;
};

// A call, cut into tiles.
struct TiledProduct {
  ProductParams call;
  int32_t batch_tokens;
  TileOrder tiles;
  int32_t splits;  // of K, among a cluster's blocks. If there are several, a cluster has one tile.
};

}  // namespace sennit::gemm::sm90
