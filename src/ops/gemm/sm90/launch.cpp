#include "ops/gemm/sm90/launch.h"

namespace sennit::gemm::sm90 {

Grid grid_for(const Cover& cover, const Rating& rating, const Call& call) {
  const ProductParams& p = call.params;
  // A partition may be made of lone pairs of SMs, where a larger cluster would fail to launch.
  const int largest_cluster = call.sm_count < call.gpu.properties().sm_count ? 2 : kMaxSplits;
  return plan(cover, rating, {p.batch_rows(), p.n, p.k, p.batch_invariant != 0, p.batches}, call.sm_count,
              largest_cluster)
      .grid;
}

TiledProduct tiled(const ProductParams& p, const Grid& grid) {
  return {
      .call = p,
      .batch_tokens = p.batch_rows(),
      .tiles = TileOrder::of(grid.token_tiles, grid.weight_tiles, p.batches),
      .splits = grid.splits,
  };
}

device::TiledMatrix weights_of(const ProductParams& p, int lines) {
  return {.data = p.b,
          .element_bytes = 1,
          .rows = p.n,
          .columns = p.k,
          .stride = p.b_stride,
          .tile_rows = lines,
          .tile_columns = kDepth,
          .swizzled = true,
          .batches = p.batches,
          .batch_stride = p.b_batch_stride};
}

device::TiledMatrix tokens_of(const ProductParams& p, int lines) {
  device::TiledMatrix tokens = weights_of(p, lines);
  tokens.data = p.a;
  tokens.rows = p.batch_rows();
  tokens.stride = p.a_stride * p.batches;
  tokens.batch_stride = p.a_stride;
  return tokens;
}

TokenMaps map_tokens(device::Device& gpu, device::TiledMatrix tokens) {
  TokenMaps maps{};
  if (tokens.rows >= tokens.tile_rows) maps.whole = gpu.map(tokens);
  tokens.tile_rows = static_cast<int>(tokens.rows % tokens.tile_rows);
  if (tokens.tile_rows > 0) maps.rest = gpu.map(tokens);
  return maps;
}

void launch_clusters(const pack::LoadedKernel& kernel, const Call& call, device::Argument arguments,
                     const Grid& grid) {
  // Only a kernel can be the other end of PDL, and the clearing of amax is none.
  const bool pdl = call.params.amax == nullptr;
  device::Launch clustered = launch_of(kernel, call.stream, arguments, grid.clusters * grid.cluster, pdl);
  clustered.cluster = grid.cluster;
  call.gpu.launch(clustered);
}

}  // namespace sennit::gemm::sm90
