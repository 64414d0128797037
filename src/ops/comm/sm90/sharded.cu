// A reduce-scatter, the Hopper boundary on this rank's tokens, and a gather of y, in one launch. The sum is
// pushed or pulled as fused_input.cuh says, and stays with its owner. And then:
//
//   epilogue warps  send each token's y as they store it.
//   consumers       receive the block's share of the peers' tokens, once they have nothing left to project.
//
// Why receiving cannot hang: nothing waits for a receiver, and roll_call.cuh sees to it that none holds an SM
// that a token of this rank needs.
#include "ops/comm/portable/record_reader.cuh"
#include "ops/comm/portable/record_writer.cuh"
#include "ops/comm/sm90/pulled_input.cuh"
#include "ops/comm/sm90/pushed_input.cuh"
#include "ops/comm/sm90/roll_call.cuh"

namespace sennit::comm {

// For PushedInput. The sums go to this rank's own inbox.
template <bool kPair>
struct ReduceScatter {
  static constexpr bool kIsPair = kPair;

  const ShardedExchange& e;

  SENNIT_DEVICE const Params& params() const { return e.scatter; }

  SENNIT_DEVICE void send(Link& link, uint32_t chunk) const {
    const Scatter<EpilogueCrew> scatter(e, link, chunk);
    kPair ? scatter.push_to_peer() : scatter.push();
  }

  SENNIT_DEVICE void reduce(Link& link, uint32_t chunk) const {
    Packet* sums = &link.inbox().data[e.first_sum];
    Scatter<EpilogueCrew>(e, link, chunk)
        .reduce_pushed<gpu::bf16, 4>(
            [&](uint32_t packet, const Payload& sum) { link.send(sums[packet], sum); });
  }

  SENNIT_DEVICE uint32_t first_packet(Link& /*link*/) const { return e.first_sum; }
  SENNIT_DEVICE int sender(Link& link, uint32_t /*packet*/) const { return link.rank(); }
};

// As mhc::sm90::NoCopy.
struct CopyToPeers {
  RecordWriter record;

  // A spoilt sum is NaNs, so a row without any spares the trip to L2.
  SENNIT_DEVICE void begin(float squares) {
    if (isnan(squares)) record.withhold_after_fault();
  }
  SENNIT_DEVICE void y(uint32_t column, const Words& values) const {
    record.put(column / sm90::kVector, values);
  }
  SENNIT_DEVICE void y_fp8(uint32_t column, uint2 values) const {
    record.put_fp8(column / sm90::kVector, {values.x, values.y});
  }
  SENNIT_DEVICE void scale(uint32_t group, uint32_t bits) const { record.put_scale(group, bits); }
  SENNIT_DEVICE void finish() const { record.finish<EpilogueCrew>(); }
};

template <class Base>
class ShardedInput : public Base {
 public:
  struct ShardedNotes : Base::OwnNotes {
    uint64_t roll_answered;  // a barrier
    uint32_t warps_done;
    bool receives_all;
    bool receives;
  };
  static_assert(kFusedSharedBytes + round_up<size_t>(sizeof(ShardedNotes), 128) <= sm90::kMaxSharedBytes);

  SENNIT_DEVICE ShardedInput(const Sm90ShardedParams& p, ShardedNotes& notes)
      : Base({p.exchange}, p.boundary.call, notes), e_(p.exchange), notes_(notes) {
    if (threadIdx.x != 0) return;
    gpu::barrier_init(notes.roll_answered, 1);
    notes.warps_done = 0;
  }

  // The roll is answered in the shadow of the block's first ticket.
  SENNIT_DEVICE void before_tokens() {
    if (EpilogueCrew::worker() == 0) {
      notes_.receives_all = roll().answer();
      gpu::barrier_arrive(notes_.roll_answered);
    }
    __syncwarp();
    Base::before_tokens();
  }

  SENNIT_DEVICE CopyToPeers copy_of_y(uint32_t token) const { return {{e_.records, Base::link(), token}}; }

  // The receivers are the blocks that have the first tokens, and so are last to end anyway. After a fault
  // nothing waits, so each spoils its own share.
  SENNIT_DEVICE void after_consuming() {
    Base::after_consuming();
    Link link = Base::link();
    const Records& records = gpu::afresh(e_).records;
    if (threadIdx.x == 0) {
      gpu::barrier_wait(notes_.roll_answered, 0);
      notes_.receives =
          sm90::first_token() < records.receivers && (roll().all_have_started() || !link.healthy());
    }
    __syncwarp();
    ConsumerCrew::sync();
    const uint32_t blocks = notes_.receives_all ? 1 : records.receivers;
    const uint32_t block = notes_.receives_all ? 0 : sm90::first_token();
    if (notes_.receives || notes_.receives_all)
      RecordReader(records, link).receive(gpu::warp() * blocks + block, sm90::kConsumerWarps * blocks);
    if (!link.healthy()) report_fault(link.channel());
    leave_with_last_warp();
  }

  SENNIT_DEVICE void after_epilogue() {
    Base::after_consuming();
    leave_with_last_warp();
  }

 private:
  SENNIT_DEVICE RollCall roll() const { return RollCall(e_.scatter.channel); }

  SENNIT_DEVICE void leave_with_last_warp() const {
    __syncwarp();
    if (gpu::lane() == 0 && gpu::count_in_block(notes_.warps_done) == sm90::kProducerWarp - 1)
      TicketCounter::leave(e_.scatter.channel);
  }

  const ShardedExchange& e_;
  ShardedNotes& notes_;
};

template <class Base>
SENNIT_DEVICE void sharded(const Sm90ShardedParams& p) {
  __shared__ typename ShardedInput<Base>::ShardedNotes notes;
  prefetch(p.exchange.scatter.operands.whole, p.exchange.scatter.operands.pitch);
  sm90::boundary<mhc::Source::kMix>(p.boundary, ShardedInput<Base>(p, notes));
}

#define SENNIT_SHARDED(name, Input)                                                    \
  extern "C" __global__ void __launch_bounds__(sm90::kThreads, 1)                      \
      comm_post_pre_sharded_sm90_##name(const __grid_constant__ Sm90ShardedParams p) { \
    sharded<Input>(p);                                                                 \
  }

SENNIT_SHARDED(pair, PushedInput<ReduceScatter<true>>)
SENNIT_SHARDED(push, PushedInput<ReduceScatter<false>>)
SENNIT_SHARDED(pull, PulledInput)

}  // namespace sennit::comm
