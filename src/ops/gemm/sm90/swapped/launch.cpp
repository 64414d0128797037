#include "ops/gemm/sm90/swapped/launch.h"

#include <algorithm>
#include <bit>

namespace sennit::gemm::sm90::swapped {
namespace {

// Each block casts all the tokens that it meets. A launch of its own costs about 1.5 us, which many steps of
// more than 16 tokens use up.
bool casts_inside(const Tiling& tiling, const Grid& grid, const Call& call) {
  if (call.cast == nullptr || !tiling.casts()) return false;
  const quantize::QuantizeParams& cast = call.cast->params;
  if (cast.type == Type::kFloat32 || cast.block == quantize::Block::kRow) return false;
  const ProductParams& p = call.params;
  const int64_t tiles = ceil_div(grid.token_tiles * grid.weight_tiles * p.batches, grid.clusters);
  const int most_steps = tiling.groups == 1 ? 48 : 24;
  return p.batch_rows() <= 16 || tiles * ceil_div(p.k, kDepth * grid.splits) <= most_steps;
}

void read_uncast_tokens(const quantize::QuantizeParams& cast, device::TiledMatrix& tokens, Arguments& a) {
  tokens.data = cast.x;
  tokens.element_bytes = 2;
  tokens.swizzled = false;
  const int64_t most = std::min<int64_t>(tokens.tile_rows, tokens.rows);
  a.casts = 1;
  a.parts_log2 = static_cast<int32_t>(std::bit_width(static_cast<unsigned>(most - 1) / 8));
  a.uncast_type = cast.type;
  a.power_of_two = cast.power_of_two;
}

Prefetch prefetch_for(const Grid& grid) {
  constexpr int64_t kMostBytes = 12 << 20;  // which stay in L2
  constexpr int64_t kBytesPerCycle = 1300;  // a little under an H100's bandwidth
  const int64_t step_bytes = grid.clusters * grid.cluster * kWeights * kDepth;
  return {.most_steps = static_cast<int32_t>(kMostBytes / step_bytes),
          .pace = static_cast<int32_t>(step_bytes / kBytesPerCycle)};
}

// Where the next launch fits beside this one, its prefetch should take over from the last loads. A warp that
// casts gets to a step later than one that does not.
int last_steps(const Tiling& tiling, bool casts) {
  if (tiling.blocks_per_sm() == 1) return INT32_MAX;
  return casts ? tiling.stages : 1;
}

}  // namespace

void launch(const RatedTiling& rated, const pack::LoadedKernel& kernel, const Call& call) {
  const Tiling& tiling = rated.tiling;
  const ProductParams& p = call.params;
  const Grid grid = grid_for(rated.cover(), rated.rating, call);
  const bool casts = casts_inside(tiling, grid, call);
  Arguments a{};
  device::TiledMatrix tokens = tokens_of(p, tiling.tokens);
  if (casts) read_uncast_tokens(call.cast->params, tokens, a);
  a.tokens = map_tokens(call.gpu, tokens);
  a.weights = call.gpu.map(weights_of(p, kWeights));
  a.product = tiled(p, grid);
  a.prefetch = prefetch_for(grid);
  // With more turns than stages, a warp could get two phases ahead of a barrier.
  a.turns = std::min(tiling.scale_warps >> a.parts_log2, tiling.stages);
  a.last_steps = last_steps(tiling, casts);
  if (!casts) call.cast_first();
  launch_clusters(kernel, call, &a, grid);
}

}  // namespace sennit::gemm::sm90::swapped
