#include "ops/comm/sm90/launch.h"

#include <algorithm>

#include "ops/mhc/sm90/launch.h"

namespace sennit::comm {
namespace {

// A fused launch draws a ticket for each chunk and one for each block, under 1024 in all.
constexpr int kMaxFusedBlocks = 256;

// A chunk that is only sent is small, so that the first tokens leave first. One that is summed too costs its
// block two crossings, so it is as large as still fills a small partition.
void cut_fused(Params& p, Algorithm algorithm) {
  constexpr uint32_t kFewBlocks = 16;
  const uint32_t most_packets = (algorithm == Algorithm::kPushOneShot ? 3 : 21) * kFusedWorkers;
  const uint32_t chunks = std::max(kFewBlocks, ceil_div(p.x.bytes, most_packets * kPacketBytes));
  cut(p, kPacketBytes, kFusedWorkers, std::min(chunks, kMaxChunks));
}

}  // namespace

void launch_sm90_fused(Algorithm algorithm, const pack::LoadedKernel& kernel, const FusedCall& call) {
  const mhc::BoundaryCall& boundary = call.boundary;
  const mhc::sm90::Room room{std::min(boundary.placement.sm_count, kMaxFusedBlocks), kFusedSharedBytes,
                             kFusedStages};
  const std::shared_ptr<void> state = boundary.barrier_state();
  Sm90FusedParams p{mhc::sm90::arguments_for(boundary, state.get(), room),
                    params_for(call.exchange, algorithm)};
  p.exchange.channel.header.signature.fused = 1;
  cut_fused(p.exchange, algorithm);
  device::Launch launch =
      launch_of(kernel, boundary.placement.stream, &p, p.boundary.plan.blocks, call.exchange.pdl);
  launch.shared_bytes = p.boundary.plan.shared_bytes;
  boundary.gpu.launch(launch);
}

}  // namespace sennit::comm
