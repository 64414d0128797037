// How a block that takes one chunk begins and ends.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/comm/portable/epoch.cuh"
#include "ops/comm/portable/handshake.cuh"
#include "ops/comm/portable/units.cuh"

namespace sennit::comm {

SENNIT_DEVICE bool is_worker() { return threadIdx.x < kWorkers; }

// For the whole block, of a launch with so many. A failed communicator's tickets mean nothing, so there it
// goes by its own index.
SENNIT_DEVICE Ticket enter_block(const Channel& channel, uint32_t blocks) {
  __shared__ Ticket ticket;
  gpu::pdl_sync_if_supported();
  if (threadIdx.x == 0) ticket = TicketCounter(channel, blocks).enter();
  __syncthreads();
  return {ticket.number < blocks ? ticket.number : blockIdx.x, ticket.epoch, ticket.skipped, ticket.healthy};
}

// Once the block has read all that it will of its peers'.
SENNIT_DEVICE void leave(const Channel& channel, bool healthy) {
  if (threadIdx.x == 0) TicketCounter::leave(channel);
  if (threadIdx.x == 0 && !healthy) report_fault(channel);
}

// For the whole block. After a fault it fills its part of the output with NaNs, which cannot pass for right.
template <class Unit>
SENNIT_DEVICE void leave_block(const Params& p, const Link& link, uint32_t ticket) {
  const bool healthy = __syncthreads_and(link.healthy()) != 0;
  leave(p.channel, healthy);
  if (healthy) return;
  const bool gathers = p.channel.header.signature.collective == Collective::kAllGather;
  SENNIT_NO_UNROLL
  for (int i = 0; i < (gathers ? 2 * p.channel.world : 2); ++i) {
    const Shard out = gathers ? p.operands.shard(i / 2) : p.operands.own;
    const Range chunk = p.chunk(i % 2 == 0 ? ticket : blockIdx.x).below(out.units(sizeof(Unit)));
    SENNIT_NO_UNROLL
    for (uint32_t index = chunk.first + threadIdx.x; index < chunk.last; index += blockDim.x) {
      store(out, index, poison<Unit>());
    }
  }
}

// The body that follows gets `p`.
#define SENNIT_COLLECTIVE(name, blocks_per_sm)                          \
  SENNIT_DEVICE void name(const Params& p);                             \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks_per_sm) \
      comm_##name(const __grid_constant__ Params p) {                   \
    name(gpu::in_place(p));                                             \
  }                                                                     \
  SENNIT_DEVICE void name(const Params& p)

}  // namespace sennit::comm
