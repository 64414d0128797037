// How a block that takes one chunk begins and ends.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/comm/portable/epoch.cuh"
#include "ops/comm/portable/handshake.cuh"
#include "ops/comm/portable/units.cuh"

namespace sennit::comm {

SENNIT_DEVICE bool is_worker() { return threadIdx.x < kWorkers; }

// For the whole block. A failed communicator's tickets mean nothing, so there it goes by its own index.
SENNIT_DEVICE Ticket enter_block(const Params& p) {
  __shared__ Ticket ticket;
  gpu::pdl_sync_if_supported();
  if (threadIdx.x == 0) ticket = TicketCounter(p.channel, p.chunks).enter();
  __syncthreads();
  return {ticket.number < p.chunks ? ticket.number : blockIdx.x, ticket.epoch, ticket.skipped,
          ticket.healthy};
}

// For the whole block. After a fault it fills its part of the output with NaNs, which cannot pass for right.
template <class Unit>
SENNIT_DEVICE void leave_block(const Params& p, const Link& link, uint32_t ticket) {
  const bool healthy = __syncthreads_and(link.healthy()) != 0;
  if (threadIdx.x == 0) TicketCounter(p.channel, p.chunks).leave();
  if (healthy) return;
  if (threadIdx.x == 0) report_fault(p.channel);
  const int shards = p.out.step == 0 ? 1 : p.channel.world;
  SENNIT_NO_UNROLL
  for (int i = 0; i < 2 * shards; ++i) {
    const Range chunk = p.chunk(i % 2 == 0 ? ticket : blockIdx.x);
    SENNIT_NO_UNROLL
    for (uint32_t index = chunk.first + threadIdx.x; index < chunk.last; index += blockDim.x) {
      store(p.out, i / 2, index, poison<Unit>());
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
