// The all-reduce and the portable mHC boundary in one launch. fused.cuh explains it.
#include "ops/comm/portable/fused.cuh"
#include "ops/comm/portable/two_shot.cuh"

namespace sennit::comm {

template <class T>
SENNIT_DEVICE void post_pre(const PortableFusedParams& p) {
  const portable::Arguments& a = p.boundary;
  portable::Shared& shared = gpu::dynamic_shared<portable::Shared>();
  portable::prefetch_weights(a.call);
  gpu::pdl_sync_if_supported();
  portable::Queue queue(a, shared);
  const auto sums = [&]() -> const Params& { return gpu::afresh(p).exchange; };
  const Ticket ticket = reduce_chunks<Payload>(a, queue, sums, [&](Link& link, uint32_t index, auto greet) {
    const Params& exchange = sums();
    const Range chunk = exchange.chunk(index);
    const auto term = [&](uint32_t packet) {
      return reinterpret_cast<const Payload*>(exchange.operands.whole)[packet];
    };
    TwoShot two_shot(link, exchange.owners);
    two_shot.scatter(chunk, threadIdx.x, term);
    greet();
    two_shot.reduce<T, kMaxRanks>(chunk, threadIdx.x, term);
    two_shot.gather(chunk, threadIdx.x, exchange.operands.own);
  });
  leave(p.exchange.channel, ticket.healthy);
  queue.await_inputs(a);
  portable::run_tasks<portable::Form<T, true>>(a, queue, shared);
}

SENNIT_PORTABLE_FUSED(post_pre, PortableFusedParams, SENNIT_TYPE)

}  // namespace sennit::comm
