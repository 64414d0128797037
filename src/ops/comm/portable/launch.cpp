#include "ops/comm/portable/launch.h"

#include <algorithm>

#include "ops/comm/sharded_launch.h"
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

// The portable boundary, whose first tasks are the chunks of `sum`.
template <class FusedParams, class Exchange>
void launch_after_chunks(const pack::LoadedKernel& kernel, const mhc::BoundaryCall& call,
                         const Exchange& exchange, const Params& sum, bool pdl) {
  mhc::Params reduced = call.params;
  reduced.x = sum.operands.own.data;
  mhc::BoundaryCall boundary{call.gpu, reduced, call.placement};
  boundary.placement.sm_count =
      std::min<int>(boundary.placement.sm_count, kMaxChunks / mhc::portable::kBlocksPerSm);
  const std::shared_ptr<void> state = boundary.barrier_state();
  const FusedParams p{mhc::portable::arguments_for(boundary, state.get(), sum.chunks), exchange};
  boundary.gpu.launch(launch_of(kernel, boundary.placement.stream, &p, p.boundary.schedule.blocks, pdl));
}

}  // namespace

void launch_collective(Algorithm algorithm, const pack::LoadedKernel& kernel, const ExchangeCall& exchange) {
  Params p = params_for(exchange, algorithm);
  cut_alike(p, algorithm);
  exchange.gpu.launch(launch_of(kernel, exchange.call.stream, &p, p.chunks, exchange.pdl));
}

void launch_portable_fused(const pack::LoadedKernel& kernel, const FusedCall& call) {
  Params exchange = params_for(call.exchange, Algorithm::kPushTwoShot);
  exchange.channel.header.signature.fused = Fused::kPortable;
  cut_alike(exchange, Algorithm::kPushTwoShot);
  launch_after_chunks<PortableFusedParams>(kernel, call.boundary, exchange, exchange, call.exchange.pdl);
}

void launch_portable_sharded(const pack::LoadedKernel& kernel, const ShardedLaunch& launch) {
  const ShardedExchange exchange =
      spread(launch.exchange,
             std::min(launch.boundary.placement.sm_count * mhc::portable::kBlocksPerSm, kMaxFusedBlocks));
  launch_after_chunks<PortableShardedParams>(kernel, launch.boundary, exchange, exchange.scatter, launch.pdl);
}

void launch_idle(const pack::LoadedKernel& kernel, const ShardedLaunch& launch) {
  const mhc::Placement& placement = launch.boundary.placement;
  const int blocks = std::min(placement.sm_count, kMaxFusedBlocks);
  const ShardedExchange exchange = spread(launch.exchange, blocks);
  launch.boundary.gpu.launch(launch_of(kernel, placement.stream, &exchange, blocks, launch.pdl));
}

}  // namespace sennit::comm
