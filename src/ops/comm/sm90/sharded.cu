// A reduce-scatter, the Hopper boundary on this rank's tokens, and a gather of y, in one launch. The sum is
// as in reduced_input.cuh, but stays with its owner. And then:
//
//   epilogue warps  send each token that they have finished.
//   consumers       receive the block's share of the peers' tokens, once they have nothing left to project.
//
// Why receiving cannot hang: nothing waits for a receiver, and roll_call.cuh sees to it that none holds an SM
// that a token of this rank needs.
#include "ops/comm/portable/gather.cuh"
#include "ops/comm/portable/scatter.cuh"
#include "ops/comm/sm90/reduced_input.cuh"
#include "ops/comm/sm90/roll_call.cuh"

namespace sennit::comm {

struct ShardedNotes : Notes {
  uint64_t roll_answered;  // a barrier
  uint32_t warps_done;
  bool receives_all;
  bool receives;
};

static_assert(kFusedSharedBytes + round_up<size_t>(sizeof(ShardedNotes), 128) <= sm90::kMaxSharedBytes);

SENNIT_DEVICE void sync_epilogue() { sm90::epilogue_barrier().sync(); }

template <Algorithm kAlgorithm>
struct ReduceScatter {
  static constexpr bool kIsPair = kAlgorithm == Algorithm::kPushOneShot;
  static constexpr bool kPulled = kAlgorithm == Algorithm::kPullTwoShot;

  const ShardedExchange& e;

  SENNIT_DEVICE Scatter<kFusedWorkers> of(Link& link, uint32_t chunk) const {
    return {e, link, chunk, epilogue_worker(), kPulled};
  }

  SENNIT_DEVICE void send(Link& link, uint32_t chunk) const {
    of(link, chunk).send([] { sync_epilogue(); });
  }

  SENNIT_DEVICE void reduce(Link& link, uint32_t chunk) const {
    Packet* sums = &link.inbox().data[e.first_sum];
    of(link, chunk).template reduce<gpu::bf16, 4>([&](uint32_t packet, const Payload& sum) {
      link.send(sums[packet], sum);
    });
  }

  SENNIT_DEVICE uint32_t first_packet(Link& /*link*/) const { return e.first_sum; }
  SENNIT_DEVICE int sender(Link& link, uint32_t /*packet*/) const { return link.rank(); }
};

template <Algorithm kAlgorithm>
class ShardedInput : public ReducedInput<ReduceScatter<kAlgorithm>> {
  using Base = ReducedInput<ReduceScatter<kAlgorithm>>;

 public:
  SENNIT_DEVICE ShardedInput(const Sm90ShardedParams& p, ShardedNotes& notes)
      : Base({p.exchange}, p.exchange.scatter, p.boundary.call, notes), e_(p.exchange), notes_(notes) {
    if (threadIdx.x != 0) return;
    gpu::barrier_init(notes.roll_answered, 1);
    notes.warps_done = 0;
  }

  // The roll is answered in the shadow of the block's first ticket.
  SENNIT_DEVICE void before_epilogue() const {
    if (epilogue_worker() == 0) {
      notes_.receives_all = roll().answer();
      gpu::barrier_arrive(notes_.roll_answered);
    }
    __syncwarp();
    Base::before_epilogue();
  }

  SENNIT_DEVICE void after_token(uint32_t token) {
    sync_epilogue();
    Link link = Base::link();
    gather(link).template send<kFusedWorkers>(token, epilogue_worker(), [] { sync_epilogue(); });
  }

  // After a fault nothing waits, so each block spoils its own share.
  SENNIT_DEVICE void after_consuming() {
    Base::after_consuming();
    Link link = Base::link();
    if (threadIdx.x == 0) {
      gpu::barrier_wait(notes_.roll_answered, 0);
      notes_.receives = roll().all_have_started() || !link.healthy();
    }
    __syncwarp();
    gpu::NamedBarrier<sm90::kConsumerWarps * kLanes>{2}.sync();
    const uint32_t blocks = notes_.receives_all ? 1 : gridDim.x;
    if (notes_.receives)
      gather(link).receive(gpu::warp() * blocks + blockIdx.x % blocks, sm90::kConsumerWarps * blocks);
    if (!link.healthy()) report_fault(link.channel());
    leave_with_last_warp();
  }

  SENNIT_DEVICE void after_epilogue() {
    Base::after_consuming();
    leave_with_last_warp();
  }

 private:
  SENNIT_DEVICE RollCall roll() const { return RollCall(e_.scatter.channel); }
  SENNIT_DEVICE RecordGather gather(Link& link) const { return {e_.records, link, e_.records.pulled != 0}; }

  SENNIT_DEVICE void leave_with_last_warp() const {
    __syncwarp();
    if (gpu::lane() == 0 && gpu::count_in_block(notes_.warps_done) == sm90::kProducerWarp - 1)
      Base::counter().leave();
  }

  const ShardedExchange& e_;
  ShardedNotes& notes_;
};

#define SENNIT_SHARDED(name, algorithm)                                                          \
  extern "C" __global__ void __launch_bounds__(sm90::kThreads, 1)                                \
      comm_post_pre_sharded_sm90_##name(const __grid_constant__ Sm90ShardedParams p) {           \
    __shared__ ShardedNotes notes;                                                               \
    prefetch(p.exchange.scatter.operands.whole, p.exchange.scatter.operands.pitch);              \
    sm90::boundary<mhc::Source::kMix>(p.boundary, ShardedInput<Algorithm::algorithm>(p, notes)); \
  }

SENNIT_SHARDED(pair, kPushOneShot)
SENNIT_SHARDED(push, kPushTwoShot)
SENNIT_SHARDED(pull, kPullTwoShot)

}  // namespace sennit::comm
