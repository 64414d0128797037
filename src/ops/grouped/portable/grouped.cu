// The grouped FP8 product for any GPU. Blocks take the tiles in turn, and none waits for another.
#include "ops/grouped/ends.cuh"
#include "ops/grouped/portable/product.cuh"
#include "ops/grouped/portable/scheduler.cuh"

namespace sennit::grouped::portable {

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
    product.for_each_sum([&](int row, int in_tile, const Run& run) {
      store_sums(p, tile.first + row, across * kColumns + in_tile, run, is_sound);
    });
  });
}

}  // namespace sennit::grouped::portable
