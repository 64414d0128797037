#include "ops/comm/portable/launch.h"

#include <algorithm>

#include "ops/mhc/portable/launch.h"

namespace sennit::comm {
namespace {

// Peers' blocks meet chunk by chunk, so this depends on nothing that ranks may differ in, such as their SMs.
// A chunk is at least a unit for each worker, in the step that has fewest.
void cut_alike(Params& p, Algorithm algorithm) {
  constexpr uint32_t kUsualChunks = 128;  // few enough to be resident together on most partitions
  const uint32_t world = p.channel.world;
  if (algorithm == Algorithm::kPullTwoShot) return cut(p, kPieceBytes, kWorkers * world, kMaxChunks);
  if (algorithm == Algorithm::kPullOneShot) return cut(p, kPieceBytes, kWorkers * 2, kMaxChunks);
  cut(p, kPacketBytes, kWorkers, kUsualChunks);
}

}  // namespace

void launch_collective(Algorithm algorithm, const pack::LoadedKernel& kernel, const ExchangeCall& exchange) {
  Params p = params_for(exchange, algorithm);
  cut_alike(p, algorithm);
  exchange.gpu.launch(launch_of(kernel, exchange.call.stream, &p, p.chunks, exchange.pdl));
}

void launch_portable_fused(const pack::LoadedKernel& kernel, const FusedCall& call) {
  Params exchange = params_for(call.exchange, Algorithm::kPushTwoShot);
  exchange.channel.header.signature.fused = 2;
  cut_alike(exchange, Algorithm::kPushTwoShot);
  mhc::Params reduced = call.boundary.params;
  reduced.x = exchange.out.data;
  mhc::BoundaryCall boundary{call.boundary.gpu, reduced, call.boundary.placement};
  boundary.placement.sm_count =
      std::min<int>(boundary.placement.sm_count, kMaxChunks / mhc::portable::kBlocksPerSm);
  const std::shared_ptr<void> state = boundary.barrier_state();
  PortableFusedParams p{mhc::portable::arguments_for(boundary, state.get(), exchange.chunks), exchange};
  p.exchange.chunks = p.boundary.schedule.blocks;
  boundary.gpu.launch(launch_of(kernel, boundary.placement.stream, &p, p.exchange.chunks, call.exchange.pdl));
}

}  // namespace sennit::comm
