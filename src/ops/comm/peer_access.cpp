#include "ops/comm/peer_access.h"

#include <strings.h>

#include <cstdlib>

#include "core/status.h"

namespace sennit::comm {
namespace {

const char* setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read
  return value != nullptr ? value : "";
}

bool needs_peer_access(std::span<const Handle> ranks, int own) {
  return !std::ranges::all_of(ranks, [&](const Handle& peer) { return peer.shares_device_with(ranks[own]); });
}

}  // namespace

void refuse_if_peer_access_is_off(std::span<const Handle> ranks, int own) {
  if (!needs_peer_access(ranks, own)) return;
  if (const char* disable = setting("NCCL_P2P_DISABLE"); std::strtol(disable, nullptr, 0) != 0)
    fail(SENNIT_UNSUPPORTED, "NCCL_P2P_DISABLE={} turns peer access off", disable);
  if (const char* level = setting("NCCL_P2P_LEVEL");
      strcasecmp(level, "LOC") == 0 || std::strcmp(level, "0") == 0)
    fail(SENNIT_UNSUPPORTED, "NCCL_P2P_LEVEL={} turns peer access off", level);
}

void probe_peer_access(device::GpuSharing& sharing, device::Device& gpu,
                       const Chosen<GpuCall<ProbeParams>>& kernel, const Channel& channel,
                       std::span<const Handle> ranks) {
  if (!needs_peer_access(ranks, channel.rank)) return;
  const device::Memory passed = sharing.allocate_on_host(kMaxRanks * sizeof(uint32_t));
  ProbeParams p{
      .windows = {}, .names = {}, .passed = reinterpret_cast<uint32_t*>(passed.get()), .rank = channel.rank};
  for (const Handle& peer : ranks) {
    p.windows[peer.rank] = channel.windows[peer.rank];
    p.names[peer.rank] = peer.window;
  }
  sharing.on_side_stream([&](void* stream) { kernel.launch({gpu, stream, gpu.properties().sm_count, p}); });
  for (const Handle& peer : ranks) {
    if (p.passed[peer.rank] == 0) {
      fail(SENNIT_UNSUPPORTED, "rank {}'s memory can be mapped, but data does not pass to and from it",
           peer.rank);
    }
  }
}

}  // namespace sennit::comm
