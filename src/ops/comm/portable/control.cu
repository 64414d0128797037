// The kernels around the collectives, none of which waits for a peer.
#include "gpu/peer.cuh"
#include "ops/comm/params.h"

namespace sennit::comm {

SENNIT_DEVICE Window& own_window(const Channel& c) { return *c.windows[c.rank]; }

extern "C" __global__ void __launch_bounds__(kHeaderLanes)
    comm_skip(const __grid_constant__ SkipParams given) {
  const SkipParams& p = gpu::in_place(given);
  if (threadIdx.x == 0) gpu::add(own_window(p.channel).skipped, p.calls);
}

extern "C" __global__ void __launch_bounds__(kHeaderLanes)
    comm_spoil(const __grid_constant__ SpoilParams given) {
  const SpoilParams& p = gpu::in_place(given);
  if (gpu::load_system(own_window(p.channel).fault) == 0) return;
  SENNIT_NO_UNROLL
  for (uint64_t i = blockIdx.x * kHeaderLanes + threadIdx.x; i < p.bytes; i += gridDim.x * kHeaderLanes)
    p.data[i] = 0xFF;
}

// A driver may grant peer access over a link that carries nothing, as under some IOMMU and ACS settings. So a
// thread for each peer reads that peer's name, writes our own beside it, and reads that back.
extern "C" __global__ void __launch_bounds__(kHeaderLanes)
    comm_probe(const __grid_constant__ ProbeParams given) {
  const ProbeParams& p = gpu::in_place(given);
  const uint32_t peer = threadIdx.x;
  if (peer >= kMaxRanks || p.windows[peer] == nullptr) return;
  Window& theirs = *p.windows[peer];
  if (gpu::load_system(theirs.name) != p.names[peer]) return;
  gpu::store_system(theirs.echoes[p.rank], p.names[p.rank]);
  gpu::system_fence();
  if (gpu::load_system(theirs.echoes[p.rank]) == p.names[p.rank]) gpu::store_system(p.passed[peer], 1U);
}

}  // namespace sennit::comm
