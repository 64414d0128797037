// Whether a GPU rank may use its peers' memory. Each of these throws SENNIT_UNSUPPORTED, with the reason, if
// not.
#pragma once

#include "ops/catalog.h"
#include "ops/comm/handle.h"
#include "ops/comm/params.h"

namespace sennit::comm {

// By NCCL's variables, which people set on machines whose peer access is broken.
void refuse_if_peer_access_is_off(std::span<const Handle> ranks, int own);

// By what a kernel finds when it reads and writes that memory. It needs no help from the peers.
void probe_peer_access(device::GpuSharing& sharing, device::Device& gpu,
                       const Chosen<GpuCall<ProbeParams>>& kernel, const Channel& channel,
                       std::span<const Handle> ranks);

}  // namespace sennit::comm
