#include "ops/gemm/sm90/large/launch.h"

#include <optional>

namespace sennit::gemm::sm90::large {
namespace {

constexpr int64_t kPrefetchedBytes = 2 << 20;  // more gets in the way of the previous kernel

bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Where TMA can bring a step's scales as a stage holds them.
std::optional<device::TiledMatrix> scales_for_tma(const Tiling& tiling, const ProductParams& p) {
  const auto [data, row_stride, column_stride] = p.scale_a;
  const int groups = ceil_div(p.k, kDepth / tiling.groups);
  const int loaded = tiling.tokens / (tiling.share == Share::kTokens ? 2 : 1);
  if (!is_aligned(data, 16)) return std::nullopt;
  device::TiledMatrix matrix{data, 4, groups, p.m, column_stride, 1, loaded, false, true, p.batches};
  if (tiling.groups == 1) {
    const bool has_columns = groups == 1 || (column_stride % 4 == 0 && column_stride >= p.m);
    return p.batches == 1 && (p.m == 1 || row_stride == 1) && has_columns ? std::optional(matrix)
                                                                          : std::nullopt;
  }
  // These are short rows, so as in TokenMaps few blocks may have some past the end.
  if (p.batch_rows() % loaded != 0 && p.batch_rows() < 8 * loaded) return std::nullopt;
  if (p.format_a.block != k1x32 || column_stride != 1 || row_stride % 4 != 0 || row_stride < groups)
    return std::nullopt;
  return {{data, 4, p.batch_rows(), groups, row_stride * p.batches, loaded, tiling.groups, false, true,
           p.batches, row_stride}};
}

bool has_quads(const Tiling& tiling, const ProductParams& p) {
  return p.format_a.block == (tiling.groups == 1 ? k1x128 : k1x32) && p.scale_a.column_stride == 1 &&
         p.scale_a.row_stride % 4 == 0 && is_aligned(p.scale_a.data, 4);
}

Arguments arguments(device::Device& gpu, const Tiling& tiling, const Grid& grid, const ProductParams& p) {
  const int64_t step_bytes = grid.clusters * grid.cluster * tiling.weights * kDepth;
  Arguments a{};
  a.tokens = map_tokens(gpu, tokens_of(p, tiling.tokens / (tiling.share == Share::kTokens ? 2 : 1)));
  a.weights = gpu.map(weights_of(p, tiling.weights / (tiling.share == Share::kWeights ? 2 : 1)));
  a.product = tiled(p, grid);
  a.prefetched_steps = static_cast<int32_t>(kPrefetchedBytes / step_bytes);
  a.weights_read_once = grid.token_tiles == 1 && tiling.share == Share::kTile ? 1 : 0;

  if (p.recipe == Recipe::kBlock && p.format_a.type == Type::kE8m0) {
    a.scales = has_quads(tiling, p) ? TokenScales::kQuads : TokenScales::kBytes;
  } else if (p.recipe == Recipe::kBlock) {
    const std::optional<device::TiledMatrix> scales = scales_for_tma(tiling, p);
    a.scales = scales ? TokenScales::kTma : TokenScales::kWords;
    if (scales) a.token_scales = gpu.map(*scales);
  }
  const bool is_16_bit = p.out_type == Type::kBFloat16 || p.out_type == Type::kFloat16;
  if (is_16_bit && p.n % 8 == 0 && p.scale_result == nullptr && p.amax == nullptr) {
    a.store_by_tma = 1;
    a.out = gpu.map({p.out, 2, p.batch_rows(), p.n, int64_t{p.n} * p.batches, 16, tiling.piece(),
                     tiling.piece() == 64, true, p.batches, p.n});
  }
  return a;
}

}  // namespace

void launch(const RatedTiling& rated, const pack::LoadedKernel& kernel, const Call& call) {
  const Grid grid = grid_for(rated.cover(), rated.rating, call);
  const Arguments made = arguments(call.gpu, rated.tiling, grid, call.params);
  call.cast_first();
  launch_clusters(kernel, call, &made, grid);
}

}  // namespace sennit::gemm::sm90::large
