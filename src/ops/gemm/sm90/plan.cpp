#include "ops/gemm/sm90/plan.h"

#include <algorithm>
#include <cmath>

namespace sennit::gemm::sm90 {
namespace {

constexpr int kBand = 8;
constexpr int64_t kPrefetchedBytes = 2 << 20;  // more gets in the way of the previous kernel
constexpr int kFewestSteps = 12;               // that pay for adding a split's sums

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Clusters of more than two leave some SMs of each group unused.
int64_t splits_that_fit(int64_t tiles, int sm_count) {
  return std::max(std::min<int64_t>(2, sm_count / tiles), sm_count * 4 / 5 / tiles);
}

double estimate_ns(const RatedTiling& rated, const Problem& problem, int sm_count) {
  constexpr double kEpilogueSteps = 1.5;
  constexpr double kBytesPerNs = 2900;
  const Tiling& tiling = rated.tiling;
  const Grid grid = lay_out(tiling, problem, sm_count);
  const int64_t blocks = grid.token_tiles * grid.weight_tiles * grid.cluster;
  const double fill = std::min(1.0, static_cast<double>(blocks) / sm_count);
  const double steps =
      static_cast<double>(ceil_div(problem.k, int64_t{kDepth} * grid.splits)) + kEpilogueSteps;
  const double work = static_cast<double>(ceil_div<int64_t>(blocks, sm_count)) * steps *
                      std::lerp(rated.lone_step_ns, rated.full_step_ns, fill * fill);
  const double memory = static_cast<double>((problem.m + problem.n) * problem.k) / kBytesPerNs;
  const double cluster = grid.splits > 1    ? 700 + 0.2 * tiling.tokens * tiling.weights
                         : grid.cluster > 1 ? 500
                                            : 0;
  // Work and memory overlap, but not perfectly where they are alike.
  return std::sqrt(std::hypot(work * work, memory * memory)) + cluster;
}

}  // namespace

Grid lay_out(const Tiling& tiling, const Problem& problem, int sm_count, int largest_cluster) {
  Grid grid{
      .token_tiles = ceil_div<int64_t>(problem.m, tiling.tokens * (tiling.share == Share::kWeights ? 2 : 1)),
      .weight_tiles = ceil_div<int64_t>(problem.n, tiling.weights * (tiling.share == Share::kTokens ? 2 : 1)),
      .splits = 1,
      .cluster = 2,
      .clusters = 0};
  const int64_t tiles = grid.token_tiles * grid.weight_tiles;
  if (tiling.share == Share::kTile) {
    const int64_t worthwhile =
        problem.batch_invariant ? 1 : ceil_div<int64_t>(problem.k, kDepth) / kFewestSteps;
    grid.splits = static_cast<int>(
        std::clamp<int64_t>(std::min(splits_that_fit(tiles, sm_count), worthwhile), 1, largest_cluster));
    grid.cluster = grid.splits;
  }
  grid.clusters = std::clamp<int64_t>(sm_count * tiling.blocks_per_sm() / grid.cluster, 1, tiles);
  return grid;
}

bool wants_idle_card(const Tiling& tiling, const Grid& grid, const Problem& problem) {
  constexpr int64_t kLongK = 4096;
  return !tiling.swapped() && tiling.weights == 64 && grid.token_tiles > 2 &&
         problem.k >= kLongK * grid.splits;
}

size_t cheapest_tiling(const Problem& problem, int sm_count) {
  std::array<double, kTilings.size()> times{};
  std::ranges::transform(kTilings, times.begin(),
                         [&](const RatedTiling& rated) { return estimate_ns(rated, problem, sm_count); });
  return std::ranges::min_element(times) - times.begin();
}

Arguments arguments(device::Device& gpu, const Tiling& tiling, const Grid& grid, const ProductParams& p) {
  const bool paired = tiling.share != Share::kTile;
  const int tokens = paired ? tiling.tokens : std::min(tiling.tokens, p.m);
  const int steps = ceil_div(p.k, kDepth);
  const auto operand = [&](const uint8_t* data, int rows, int64_t stride, int tile_rows, Share halved) {
    return gpu.map({data, 1, rows, p.k, stride, tile_rows / (tiling.share == halved ? 2 : 1), kDepth, true});
  };
  const bool read_once = grid.token_tiles == 1 && !paired;
  const int64_t step_bytes = grid.clusters * grid.cluster * tiling.weights * kDepth;
  Arguments a{};
  a.tokens = operand(p.a, p.m, p.a_stride, tokens, Share::kTokens);
  a.weights = operand(p.b, p.n, p.b_stride, tiling.weights, Share::kWeights);
  a.call = p;
  a.token_tiles = static_cast<int32_t>(grid.token_tiles);
  a.weight_tiles = static_cast<int32_t>(grid.weight_tiles);
  a.band = kBand;
  a.splits = grid.splits;
  a.stage_bytes = (tokens + tiling.weights) * kDepth;
  a.prefetched_steps = static_cast<int32_t>(kPrefetchedBytes / step_bytes);
  a.weights_read_once = read_once ? 1 : 0;

  const Strided<const float>& scales = p.scale_a;
  const bool columns_aligned = steps == 1 || (scales.column_stride % 4 == 0 && scales.column_stride >= p.m);
  if (p.recipe == Recipe::kBlock && (p.m == 1 || scales.row_stride == 1) && columns_aligned &&
      is_aligned(scales.data)) {
    a.scales_by_tma = 1;
    a.token_scales = gpu.map({scales.data, 4, steps, p.m, scales.column_stride, 1, tiling.tokens, false});
  }
  const bool is_16_bit = p.out_type == Type::kBFloat16 || p.out_type == Type::kFloat16;
  if (!tiling.swapped() && is_16_bit && p.n % 8 == 0 && p.scale_result == nullptr && p.amax == nullptr) {
    a.store_by_tma = 1;
    a.out = gpu.map({p.out, 2, p.m, p.n, p.n, 16, tiling.piece(), tiling.piece() == 64});
  }
  return a;
}

}  // namespace sennit::gemm::sm90
