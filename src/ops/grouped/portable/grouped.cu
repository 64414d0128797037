// The grouped FP8 product for any GPU. Blocks take the tiles in turn, and none waits for another.
#include "ops/grouped/portable/product.cuh"
#include "ops/grouped/portable/scheduler.cuh"

namespace sennit::grouped::portable {

// By the whole block.
SENNIT_DEVICE bool has_sound_ends(const GroupedParams& p) {
  bool is_sound = true;
  for (int group = static_cast<int>(threadIdx.x); group < p.groups; group += kThreads)
    is_sound &= p.ends[group] >= (group > 0 ? p.ends[group - 1] : 0) && p.ends[group] <= p.m;
  return __syncthreads_and(is_sound) != 0;
}

// The rows after the last group are one more, whose sums stay zero. Unsound ends leave all rows to it.
extern "C" __global__ void __launch_bounds__(kThreads)
    fp8_portable_grouped(const __grid_constant__ GroupedParams given) {
  const GroupedParams& p = gpu::in_place(given);
  const bool is_sound = has_sound_ends(p);
  const int groups = is_sound ? p.groups : 0;
  const auto end_of = [&](int group) { return group < groups ? p.ends[group] : p.m; };
  for_each_tile(groups + 1, end_of, ceil_div(p.n, kColumns), [&](RowTile tile, int across) {
    Product product(tile.rows);
    if (tile.group < groups) {
      product.multiply<Fp8Step>(
          p.a, [&](int row) { return tile.first + row; }, p.b, tile.group, Columns::adjacent(across, p.n),
          p.k);
    }
    product.for_each_sum([&](int row, int in_tile, Run run) {
      const int column = across * kColumns + in_tile;
      const int64_t first = int64_t{tile.first + row} * p.n + column;
      SENNIT_UNROLL
      for (float& value : run.values) value = is_sound ? value : __uint_as_float(0x7FC00000U);
      if (p.n % kRun != 0) return gpu::store_part(p.out, p.out_type, first, run, p.n - column);
      if (column < p.n) gpu::store_run(p.out, p.out_type, first, run);
    });
  });
}

}  // namespace sennit::grouped::portable
