// Either of the experts' products, for any GPU.
//
//   gate_up   gathers an expert's tokens as it multiplies them, and casts their SwiGLU.
//   down      stores each slot's result. With few tokens, the block that delivers the last of a token's
//             results, for some columns, adds them all up in the order of the slots.
//
// So no block waits for another, and who comes last changes no bit.
#include "ops/grouped/portable/product.cuh"
#include "ops/grouped/portable/scheduler.cuh"
#include "ops/moe/tokens.cuh"

namespace sennit::moe {

using namespace grouped::portable;

static_assert(kSumColumns == kColumns);

template <class... Arguments>
SENNIT_DEVICE void multiply_by(Type weight, Product& product, const Arguments&... arguments) {
  if (weight == Type::kE2m1Pair) return product.multiply<Mxfp4Step>(arguments...);
  product.multiply<Fp8Step>(arguments...);
}

SENNIT_DEVICE int token_of(const ExpertsParams& p, int sorted_row) {
  return p.sorted[sorted_row] / p.token_slots();
}

// By the whole block, once it has stored its results.
SENNIT_DEVICE void sum_finished_tokens(const ExpertsParams& p, RowTile tile, int across) {
  constexpr int kRuns = kColumns / kRun;
  __shared__ uint64_t places[kRows];  // of the tokens that are finished
  const int thread = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (thread < tile.rows)
    places[thread] =
        arrive(p.arrivals[int64_t{token_of(p, tile.first + thread)} * ceil_div(p.hidden, kColumns) + across]);
  __syncthreads();
  const int column = across * kColumns + thread % kRuns * kRun;
  SENNIT_NO_UNROLL
  for (int row = thread / kRuns; row < tile.rows && column < p.hidden; row += kThreads / kRuns) {
    if (places[row] != 0) sum_slots<2>(p, token_of(p, tile.first + row), places[row], column);
  }
}

SENNIT_DEVICE void gate_up_tile(const ExpertsParams& p, RowTile tile, int across) {
  const Weights& weights = p.weights_of(tile.group);
  const int left = across * kHalf;
  const int width = weights.width;
  if (left >= width) return;
  Product product(tile.rows);
  const auto line_of = [&](int row) { return token_of(p, tile.first + row); };
  multiply_by(weights.gate_up.type, product, p.x, line_of, weights.gate_up, p.index_of(tile.group),
              Columns{{left, width + left}, {width, 2 * width}}, p.hidden);
  const ExpertsParams& after = gpu::afresh(p);
  product.for_each_run([&](float gate, float up) { return swiglu(gate, up, after.limit); },
                       [&](int row, int column, const Run& run) {
                         const auto& cast = after.cast_h;
                         const bool exists = row < tile.rows && left + column < width;
                         const uint2 bytes = cast_run(cast, tile.first + row, left + column, run, exists);
                         if (exists)
                           store_bytes(cast.q + (tile.first + row) * cast.columns, left + column, bytes,
                                       false);
                       });
}

SENNIT_DEVICE void down_tile(const ExpertsParams& p, RowTile tile, int across) {
  const Weights& weights = p.weights_of(tile.group);
  Product product(tile.rows);
  const auto line_of = [&](int row) { return tile.first + row; };
  multiply_by(weights.down.type, product, p.h, line_of, weights.down, p.index_of(tile.group),
              Columns::adjacent(across, p.hidden), weights.width);
  const ExpertsParams& after = gpu::afresh(p);
  product.for_each_sum([&](int row, int in_tile, const Run& run) {
    const int column = across * kColumns + in_tile;
    const int64_t slot = after.sorted[tile.first + row];
    if (column < after.hidden)
      gpu::store_run(after.results, Type::kBFloat16, slot * after.hidden + column, run);
  });
  if (after.down_sums != 0) sum_finished_tokens(after, tile, across);
}

template <void (*kUse)(const ExpertsParams&, RowTile, int)>
SENNIT_DEVICE void for_each_sorted_tile(const ExpertsParams& p, int tiles_across) {
  const auto end_of = [&](int group) { return p.ends[group]; };
  for_each_tile(p.groups(), end_of, tiles_across,
                [&](RowTile tile, int across) { kUse(gpu::afresh(p), tile, across); });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_product(const __grid_constant__ ProductCall given) {
  const ProductCall& call = gpu::in_place(given);
  const ExpertsParams& p = call.params;
  if (call.layer == Layers::kDown) return for_each_sorted_tile<down_tile>(p, ceil_div(p.hidden, kColumns));
  for_each_sorted_tile<gate_up_tile>(p, ceil_div(static_cast<int>(p.cast_h.columns), kHalf));
}

}  // namespace sennit::moe
