// post_pre for a few tokens, with the bits of boundary.cuh's.
//
// At this size the time is one chain of trips to memory, and an SM takes as long to load a whole slice of fn
// as that needs to come from DRAM. So a work unit is just one band of a slice, for one tile. It has a block
// to itself, which needs no pipeline, sends its sums and ends. Each token has a block too, where one
// warp makes the mixes and six the rows. Those write y while Sinkhorn's iterations run, and with pre_mix
// given before any sum has come.
//
// Why it cannot hang: a work unit waits for nothing, and blocks start in the order of their numbers, so every
// unit has started before any token's block does. One free SM is enough.
#include "gpu/code_order.cuh"
#include "gpu/pdl.cuh"
#include "ops/mhc/sm90/epilogue.cuh"
#include "ops/mhc/sm90/input.cuh"
#include "ops/mhc/sm90/projection.cuh"
#include "ops/mhc/sm90/sinkhorn.cuh"

namespace sennit::mhc::sm90 {

SENNIT_DEVICE void project_band(const Arguments& a, Shared& shared) {
  const Params& p = a.call;
  const int band = static_cast<int>(blockIdx.x % kBands);
  const int slice = static_cast<int>(blockIdx.x / kBands % a.plan.slices);
  const uint32_t tile = blockIdx.x / kBands / a.plan.slices;
  const OwnX own{min(tile * kTileTokens + own_row(), p.tokens - 1),
                 static_cast<uint32_t>(clamped_column(p, slice))};
  const Words* own_weights = gpu::settled(Weights<1>::first_of(p, slice, band));  // ahead of the wait
  const bool leads = blockIdx.x == 0;
  const bool sends = threadIdx.x < kLanes;
  // Until the previous kernel has ended, it may still be writing fn. Prefetching by lines would hold up the
  // loads where that has ended already.
  if (tile == 0 && threadIdx.x >= kDecodeThreads - kLanes) {
    const int row = band * kBandRows + gpu::lane() / kStreams;
    gpu::prefetch_run(Weights<1>::find(p, row, gpu::lane() % kStreams, slice * kSliceWidth),
                      min(kSliceWidth, p.hidden - slice * kSliceWidth) * sizeof(float));
  }
  gpu::pdl_wait();

  Epoch epoch(a, leads, sends);
  Words* scratch = reinterpret_cast<Words*>(shared.stages());
  Weights<1>::request(scratch, p, own_weights);
  Words inputs[kStreams + 1];
  Quad mixes[kStreams + 1];
  SENNIT_UNROLL
  for (int row = 0; row <= kStreams; ++row) {
    inputs[row] = gpu::load(input_row(p, own.token, row) + own.column);
    mixes[row] = *mix_row(p, own.token, row);
  }
  const Weights<1> weights(scratch);  // while the inputs are on their way
  inputs[kStreams] = SummedInput{.p = p}.complete(own, inputs[kStreams]);
  Words rows[kStreams];
  mix_streams(inputs, mixes, rows);
  SENNIT_UNROLL
  for (Words& row : rows) row = is_inside(p, slice) ? row : Words{};
  Projection(weights, rows).store(shared.warp_sums[threadIdx.x / kLanes]);
  __syncthreads();
  if (!sends) return;
  epoch.learn();
  send_band(a, shared.warp_sums, tile, slice, band, epoch.tag());
  if (leads) epoch.prepare_next();
}

// This and write_rows are each one turn of a role of boundary.cuh's. The roles' own loops would cost 0.2 µs.
SENNIT_DEVICE void write_mixes(const Arguments& a, Shared& shared) {
  const Params& p = a.call;
  const uint32_t token = first_token();
  Epoch epoch(a, false);
  const OwnMix own(p);
  const float given = own.given_weight(token);
  const bool y_first = p.pre_mix != nullptr && !p.is_in_place();
  if (y_first) hand_over(shared, given);
  epoch.learn();
  Receiver receiver(a, epoch.tag());
  const float sum = receiver.receive(token);
  const Gate gate = own.gate(sum, receiver.timed_out());
  if (!y_first) hand_over(shared, own.weight(gate, given, receiver.timed_out()));
  CombMixes comb_mixes(p, shared.backlog);
  own.store(token, gate, comb_mixes);
  comb_mixes.write();
}

SENNIT_DEVICE void write_rows(const Arguments& a, Shared& shared, int part) {
  using Row = TokenRow<Source::kMix, /*kFits=*/true>;
  const Params& p = a.call;
  const Row row(a, shared, 0, first_token());
  if (part == kEpilogueWarps - 1 && gpu::elect_one())
    row.start_loading(shared.mixes[0], shared.barriers.token_loaded[0], p.norm_weight != nullptr);
  const bool held = p.is_in_place();
  const auto await_weights = [&] { weights_ready(shared).sync(); };
  token_pipeline(shared).wait({0, 0});
  SummedInput input{.p = p};
  row.write_rows(part, Row::Mixes(shared.mixes[0]), input, held, await_weights);
  if (!held) await_weights();
  const Quad weights = *reinterpret_cast<const Quad*>(shared.mailbox.weights);
  NoCopy copy;
  write_y_together(shared, row, part, weights, row.collapse(part, weights, held), copy);
}

// Warps four apart share a scheduler. Sinkhorn's chain has one to itself.
SENNIT_DEVICE void finish_token(const Arguments& a, Shared& shared) {
  constexpr int kIdleWarp = 4;
  const Params& p = a.call;
  const int warp = gpu::warp();
  init(a.plan, shared);
  if (warp == kIdleWarp) {
    const void* small[] = {a.state, p.scale, p.base, mix_row(p, first_token(), 0),
                           mix_row(p, first_token(), kStreams)};
    SENNIT_UNROLL
    for (const void* each : small) gpu::prefetch_line(each);
    if (gpu::lane() < kStreams)
      gpu::prefetch_run(input_row(p, first_token(), gpu::lane()), p.hidden * sizeof(Element));
    return;
  }
  gpu::pdl_sync();
  SENNIT_FIRST_UNLESS (warp > 0) return write_mixes(a, shared);
  write_rows(a, shared, warp - 1 - (warp > kIdleWarp));
}

extern "C" __global__ void __launch_bounds__(kDecodeThreads, 2)
    SENNIT_TYPED(mhc_sm90_decode_compact)(const __grid_constant__ Arguments a) {
  Shared& shared = own_shared();
  SENNIT_FIRST_UNLESS (first_token() < a.call.tokens) return project_band(a, shared);
  finish_token(a, shared);
}

}  // namespace sennit::mhc::sm90
