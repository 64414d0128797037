// post_pre for a few tokens, with the bits of boundary.cuh's.
//
// At this size the time is one chain of trips to memory, and an SM takes as long to load a whole slice of fn
// as that needs to come from DRAM. So a work unit is just one band of a slice, for one tile. It has a block
// to itself, which needs no pipeline, sends its sums and ends. Each token has a block too, for
// boundary.cuh's Sinkhorn warp and epilogue. Those write y while Sinkhorn's iterations run, and with
// pre_mix given before any sum has come.
//
// Why it cannot hang: a work unit waits for nothing, and blocks start in the order of their numbers, so every
// unit has started before any token's block does. One free SM is enough.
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
  inputs[kStreams] = SummedInput{.p = p}.complete(own, inputs[kStreams]);
  Words rows[kStreams];
  mix_streams(inputs, mixes, rows);
  SENNIT_UNROLL
  for (Words& row : rows) row = is_inside(p, slice) ? row : Words{};
  Projection(Weights<1>(scratch), rows).store(shared.warp_sums[threadIdx.x / kLanes]);
  __syncthreads();
  if (!sends) return;
  epoch.learn();
  send_band(a, shared.warp_sums, tile, slice, band, epoch.tag());
  if (leads) epoch.prepare_next();
}

// Warps four apart share a scheduler. Sinkhorn's chain has one to itself.
SENNIT_DEVICE void finish_token(const Arguments& a, Shared& shared) {
  constexpr int kSinkhornWarp = 3;
  const Params& p = a.call;
  const int warp = gpu::warp();
  init(a.plan, shared);
  if (warp == kSinkhornWarp + 4) {
    const void* small[] = {a.state, p.scale, p.base, mix_row(p, first_token(), 0),
                           mix_row(p, first_token(), kStreams)};
    SENNIT_UNROLL
    for (const void* each : small) gpu::prefetch_line(each);
    if (gpu::lane() < kStreams)
      gpu::prefetch_run(input_row(p, first_token(), gpu::lane()), p.hidden * sizeof(Element));
    return;
  }
  gpu::pdl_sync();
  if (warp == kSinkhornWarp) return run_sinkhorn_warp(a, shared, p.pre_mix != nullptr && !p.is_in_place());
  SummedInput input{.p = p};
  Epilogue<Source::kMix, /*kRowsFit=*/true>(a, shared, warp - (warp > kSinkhornWarp)).run(input);
}

extern "C" __global__ void __launch_bounds__(kDecodeThreads, 2)
    SENNIT_TYPED(mhc_sm90_decode_compact)(const __grid_constant__ Arguments a) {
  Shared& shared = own_shared();
  if (has_own_unit(a)) return project_band(a, shared);
  finish_token(a, shared);
}

}  // namespace sennit::mhc::sm90
