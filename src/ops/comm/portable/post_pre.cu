// The all-reduce and the portable mHC boundary in one launch. The boundary's first tasks are the chunks of
// the all-reduce: they sum x into the scratch buffer, where it stays in L2, and the others wait for them.
//
// Why it cannot hang: a chunk waits only for the peers' same chunk, and every rank draws them in order.
#include "gpu/pdl.cuh"
#include "ops/comm/portable/block.cuh"
#include "ops/comm/portable/two_shot.cuh"
#include "ops/mhc/portable/boundary.cuh"

namespace sennit::comm {

namespace portable = mhc::portable;

static_assert(portable::kThreads == kWorkers);

// After a fault it gives NaNs, which cannot pass for right.
template <class T>
SENNIT_DEVICE void reduce_chunk(const Params& p, Link& link, uint32_t skipped, uint32_t index) {
  const Range chunk = p.chunk(index);
  const auto term = [&](uint32_t packet) { return reinterpret_cast<const Payload*>(p.x.data)[packet]; };
  const bool greets = gpu::warp() == 0;
  Handshake handshake(link, skipped);
  TwoShot two_shot(link, p.owners);
  if (greets && index == 0) handshake.announce();
  two_shot.scatter(chunk, threadIdx.x, term);
  if (greets && index == 0) handshake.retag_old_words();
  if (greets) handshake.verify();
  two_shot.reduce<T, kMaxRanks>(chunk, threadIdx.x, term);
  two_shot.gather(chunk, threadIdx.x, p.out);
  link.require(__syncthreads_and(link.healthy()) != 0);
  if (link.healthy()) return;
  SENNIT_NO_UNROLL
  for (uint32_t packet = chunk.first + threadIdx.x; packet < chunk.last; packet += kWorkers)
    store(p.out, 0, packet, poison<Payload>());
}

template <class T>
SENNIT_DEVICE void fused(const PortableFusedParams& p) {
  const portable::Arguments& a = p.boundary;
  portable::Shared& shared = gpu::dynamic_shared<portable::Shared>();
  portable::prefetch_weights(a.call);
  gpu::pdl_sync_if_supported();
  portable::Queue queue(a, shared);
  const Ticket ticket = enter_block(p.exchange);
  bool healthy = ticket.healthy;
  for (queue.advance(a); queue.task().job == portable::Job::kInput; queue.advance(a)) {
    const Params& exchange = gpu::afresh(p).exchange;
    Link link(exchange.channel, ticket.epoch, healthy);
    reduce_chunk<T>(exchange, link, ticket.skipped, queue.task().index);
    healthy = link.healthy();
    queue.request(a);
    portable::Queue::publish_input(a);
  }
  if (threadIdx.x == 0) TicketCounter(p.exchange.channel, p.exchange.chunks).leave();
  if (threadIdx.x == 0 && !healthy) report_fault(p.exchange.channel);
  queue.await_inputs(a);
  portable::run_tasks<portable::Form<T, true>>(a, queue, shared);
}

#define SENNIT_FUSED_NAMED(type)                                                     \
  extern "C" __global__ void __launch_bounds__(kWorkers, portable::kBlocksPerSm)     \
      comm_post_pre_portable_##type(const __grid_constant__ PortableFusedParams p) { \
    fused<gpu::type>(gpu::in_place(p));                                              \
  }
#define SENNIT_FUSED(type) SENNIT_FUSED_NAMED(type)

SENNIT_FUSED(SENNIT_TYPE)

}  // namespace sennit::comm
