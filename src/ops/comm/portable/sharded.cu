// A reduce-scatter, the portable mHC boundary on this rank's tokens, and a gather of y, in one launch. The
// sum is as in fused.cuh. A task that has collapsed some tokens sends them, and a block with no task left
// receives.
//
// Why receiving cannot hang: by then every task of this rank is with a running block, and no task of any rank
// waits for a record.
#include "ops/comm/portable/fused.cuh"
#include "ops/comm/portable/gather.cuh"
#include "ops/comm/portable/scatter.cuh"

namespace sennit::comm {

template <class T>
SENNIT_DEVICE void post_pre_sharded(const PortableShardedParams& p) {
  __shared__ Ticket ticket;  // the boundary needs every register
  const portable::Arguments& a = p.boundary;
  portable::Shared& shared = gpu::dynamic_shared<portable::Shared>();
  portable::prefetch_weights(a.call);
  gpu::pdl_sync_if_supported();
  portable::Queue queue(a, shared);
  const auto sync = [] { __syncthreads(); };
  const auto sums = [&]() -> const Params& { return gpu::afresh(p).exchange.scatter; };
  const Ticket drawn = reduce_chunks<Piece>(a, queue, sums, [&](Link& link, uint32_t index, auto greet) {
    const ShardedExchange& e = gpu::afresh(p).exchange;
    Scatter<kWorkers> scatter(e, link, index, threadIdx.x, e.pulled != 0);
    scatter.send(sync);
    greet();
    scatter.template reduce<T, kMaxRanks>(
        [&](uint32_t packet, const Payload& sum) { payload_in(e.scatter.operands.own.data, packet) = sum; });
  });
  if (threadIdx.x == 0) ticket = drawn;
  queue.await_inputs(a);

  portable::run_tasks<portable::Form<T, true>>(a, queue, shared, [&](int first, int tokens) {
    const ShardedExchange& e = gpu::afresh(p).exchange;
    Link link(e.scatter.channel, ticket.epoch, ticket.healthy);
    sync();
    SENNIT_NO_UNROLL
    for (int token = first; token < first + tokens; ++token)
      RecordGather(e.records, link, e.records.pulled != 0).send<kWorkers>(token, portable::thread(), sync);
  });
  const ShardedExchange& e = gpu::afresh(p).exchange;
  leave_fused(e.scatter.channel, gridDim.x, receive_in_block(e, ticket));
}

SENNIT_PORTABLE_FUSED(post_pre_sharded, PortableShardedParams, SENNIT_TYPE)

}  // namespace sennit::comm
