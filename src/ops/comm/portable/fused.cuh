// What the portable kernels share that have a sum over ranks inside the boundary. Its first tasks are the
// chunks of that sum: they put x in the scratch buffer, where it stays in L2, and the other tasks wait for
// them.
//
// Why it cannot hang: a chunk waits only for the peers' sending, and every rank draws its chunks in order.
#pragma once

#include "ops/comm/portable/block.cuh"
#include "ops/mhc/portable/boundary.cuh"

namespace sennit::comm {

namespace portable = mhc::portable;

static_assert(portable::kThreads == kWorkers);

// Runs the chunks that the block draws, and returns its ticket, which says whether all went well.
// `reduce(link, chunk, greet)` is for the whole block, and calls greet() once it has sent its terms. After a
// fault the chunk's units are NaNs, which cannot pass for right.
template <class Unit, class Sums, class Reduce>
SENNIT_DEVICE Ticket reduce_chunks(const portable::Arguments& a, portable::Queue& queue, Sums sums,
                                   Reduce reduce) {
  Ticket ticket = enter_block(sums().channel, a.schedule.blocks);
  // The first chunk's block would not do: it may enter after another has found a mismatch, and send nothing.
  if (gpu::warp() == 0 && ticket.number == 0) {
    Link link(sums().channel, ticket.epoch, ticket.healthy);
    Handshake(link, ticket.skipped).announce();
  }
  for (queue.advance(a); queue.task().job == portable::Job::kInput; queue.advance(a)) {
    const Params& p = sums();
    const uint32_t index = queue.task().index;
    Link link(p.channel, ticket.epoch, ticket.healthy);
    reduce(link, index, [&] {
      if (gpu::warp() != 0) return;
      Handshake handshake(link, ticket.skipped);
      if (index == 0) handshake.retag_old_words();
      handshake.verify();
    });
    ticket.healthy = __syncthreads_and(link.healthy()) != 0;
    const Range spoilt = p.chunk(index).below(ticket.healthy ? 0 : p.operands.own.units(sizeof(Unit)));
    SENNIT_NO_UNROLL
    for (uint32_t unit = spoilt.first + threadIdx.x; unit < spoilt.last; unit += kWorkers)
      reinterpret_cast<Unit*>(p.operands.own.data)[unit] = poison<Unit>();
    queue.request(a);
    portable::Queue::publish_input(a);
  }
  return ticket;
}

#define SENNIT_PORTABLE_FUSED_NAMED(op, Arguments, type)                         \
  extern "C" __global__ void __launch_bounds__(kWorkers, portable::kBlocksPerSm) \
      comm_##op##_portable_##type(const __grid_constant__ Arguments p) {         \
    op<gpu::type>(gpu::in_place(p));                                             \
  }
#define SENNIT_PORTABLE_FUSED(op, Arguments, type) SENNIT_PORTABLE_FUSED_NAMED(op, Arguments, type)

}  // namespace sennit::comm
