// The experts for any GPU, in three launches.
//
//   sort      lists each expert's slots, and casts x.
//   gate_up   gathers an expert's tokens as it multiplies them, and casts their SwiGLU.
//   down      multiplies again, and leaves each slot's result in the workspace. The block that delivers the
//   last
//             of a token's results, for some columns, adds them all up in the order of the slots.
//
// So no block waits for another, and who comes last changes no bit. `sort` sets all the state that the others
// read, so a replay finds nothing of the last run.
#include "ops/grouped/portable/product.cuh"
#include "ops/grouped/portable/scheduler.cuh"
#include "ops/moe/portable/sort.cuh"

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
  constexpr int kUnfinished = -1;
  constexpr int kRuns = kColumns / kRun;
  __shared__ int tokens[kRows];
  const int thread = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (thread < tile.rows) {
    const int token = token_of(p, tile.first + thread);
    gpu::release_fence();
    const uint32_t earlier =
        gpu::draw_ticket(p.arrivals[int64_t{token} * ceil_div(p.hidden, kColumns) + across]);
    gpu::acquire_fence();
    tokens[thread] = earlier + 1 == live_slots(p, token) ? token : kUnfinished;
  }
  __syncthreads();
  const int column = across * kColumns + thread % kRuns * kRun;
  SENNIT_NO_UNROLL
  for (int row = thread / kRuns; row < tile.rows && column < p.hidden; row += kThreads / kRuns) {
    if (tokens[row] != kUnfinished) sum_slots(p, tokens[row], column);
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
                         cast_run(after.cast_h, tile.first + row, left + column, run,
                                  row < tile.rows && left + column < width);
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
  sum_finished_tokens(after, tile, across);
}

template <void (*kUse)(const ExpertsParams&, RowTile, int)>
SENNIT_DEVICE void for_each_sorted_tile(const ExpertsParams& p, int tiles_across) {
  const auto end_of = [&](int group) { return p.ends[group]; };
  for_each_tile(p.groups(), end_of, tiles_across,
                [&](RowTile tile, int across) { kUse(gpu::afresh(p), tile, across); });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_sort(const __grid_constant__ ExpertsParams given) {
  const ExpertsParams& p = gpu::in_place(given);
  const int block = static_cast<int>(blockIdx.x);
  if (block < p.groups()) return list_slots(p, block);
  prepare_token(p, block - p.groups());
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_gate_up(const __grid_constant__ ExpertsParams given) {
  const ExpertsParams& p = gpu::in_place(given);
  for_each_sorted_tile<gate_up_tile>(p, ceil_div(static_cast<int>(p.cast_h.columns), kHalf));
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_down(const __grid_constant__ ExpertsParams given) {
  const ExpertsParams& p = gpu::in_place(given);
  for_each_sorted_tile<down_tile>(p, ceil_div(p.hidden, kColumns));
}

}  // namespace sennit::moe
