// A reduce-scatter, the portable mHC boundary on this rank's tokens, and a gather of y, in one launch. The
// sum is as in fused.cuh. A task that has collapsed some tokens sends them, and a block with no task left
// receives.
//
// Why receiving cannot hang: by then every task of this rank is with a running block, and no task of any rank
// waits for a record.
#include "ops/comm/portable/fused.cuh"
#include "ops/comm/portable/record_reader.cuh"
#include "ops/comm/portable/record_writer.cuh"
#include "ops/comm/portable/scatter.cuh"

namespace sennit::comm {

// For the whole block, after a barrier that follows its stores of the token, which it reads back.
SENNIT_DEVICE void send_token(const Records& r, const Link& link, uint32_t own_token) {
  const uint32_t token = r.first_tokens[link.rank()] + own_token;
  RecordWriter record(r, link, own_token);
  record.withhold_after_fault();
  const auto scale = [&](uint32_t group) -> uint32_t {
    const uint8_t* at = r.y_scale.at(token, min(group, r.groups - 1));
    return r.scales_are_bytes != 0 ? *at : *reinterpret_cast<const uint32_t*>(at);
  };
  const auto& [y, fp8, scales] = r.sections;
  const auto piece = [&](uint32_t index) {
    const Records::Section& section = index < r.sections[Records::kFp8].first ? y : fp8;
    if (index < scales.first)
      return reinterpret_cast<const Piece*>(section.rows)[token * section.pieces + index - section.first];
    const uint32_t group = 2 * (index - scales.first);
    return Piece{scale(group), 0, scale(group + 1), 0};
  };
  stream_units<4>({0, scales.first + scales.pieces}, portable::thread(), piece,
                  [&](uint32_t index, const Piece& loaded) { record.put(index, loaded); });
  record.finish<BlockCrew>();
}

template <class T>
SENNIT_DEVICE void post_pre_sharded(const PortableShardedParams& p) {
  __shared__ Ticket ticket;  // the boundary needs every register
  const portable::Arguments& a = p.boundary;
  portable::Shared& shared = gpu::dynamic_shared<portable::Shared>();
  portable::prefetch_weights(a.call);
  gpu::pdl_sync_if_supported();
  portable::Queue queue(a, shared);
  const auto sums = [&]() -> const Params& { return gpu::afresh(p).exchange.scatter; };
  const Ticket drawn = reduce_chunks<Piece>(a, queue, sums, [&](Link& link, uint32_t index, auto greet) {
    const ShardedExchange& e = gpu::afresh(p).exchange;
    Scatter<BlockCrew> scatter(e, link, index);
    e.flags != 0 ? scatter.stage() : scatter.push();
    greet();
    uint8_t* x = e.scatter.operands.own.data;
    if (e.flags != 0) return scatter.reduce_staged<T>(reinterpret_cast<Piece*>(x));
    scatter.reduce_pushed<T, kMaxRanks>(
        [&](uint32_t packet, const Payload& sum) { payload_in(x, packet) = sum; });
  });
  if (threadIdx.x == 0) ticket = drawn;
  queue.await_inputs(a);

  portable::run_tasks<portable::Form<T, true>>(a, queue, shared, [&](int first, int tokens) {
    const ShardedExchange& e = gpu::afresh(p).exchange;
    Link link(e.scatter.channel, ticket.epoch, ticket.healthy);
    __syncthreads();
    SENNIT_NO_UNROLL
    for (int token = first; token < first + tokens; ++token) send_token(e.records, link, token);
  });
  receive_and_leave(gpu::afresh(p).exchange, ticket, ticket.number, gpu::afresh(a).schedule.blocks);
}

SENNIT_PORTABLE_FUSED(post_pre_sharded, PortableShardedParams, SENNIT_TYPE)

}  // namespace sennit::comm
