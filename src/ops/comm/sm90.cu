// The all-reduce inside the Hopper boundary. The exchange runs on warps that would be idle, while the
// mixers fetch their weights:
//
//   the second balancer  draws the block's first ticket, and with it the epoch, and exchanges headers.
//   the collapse warps   draw chunks of x and send them. With more than two ranks they also sum and
//                        broadcast their share of each. Only when none is left do they start to collapse.
//   the mixers           stage this rank's x as ever, and then patch each row from the inbox: with two
//                        ranks they add the peer's term, and with more they take the owner's sum.
//
// Why it cannot hang: sending waits for nothing, summing only for the peers' sending of the same chunk, and
// mixers only for those two. Chunks are drawn in order, so one resident block on each rank can do them all.
// That is also the order of the tokens, so the mixers start while later chunks are still on their way.
#include "ops/comm/handshake.cuh"
#include "ops/comm/turnstile.cuh"
#include "ops/comm/two_shot.cuh"
#include "ops/mhc/sm90_boundary.cuh"

namespace sennit::comm {

namespace sm90 = mhc::sm90;
using gpu::kLanes;

static_assert(sm90::kCollapseWarps * kLanes == kWorkers && sm90::kMixerWarps * kLanes == kWorkers);

struct Notes {
  Packet requested[2][sm90::kMixerWarps * kLanes];  // each mixer thread's own
  uint64_t briefings[3];
  Turn first;
  Turn later[2];  // alternately
  bool agreed;
};

template <bool kTwoShot>
class ReducedInput {
 public:
  // The boundary starts with a __syncthreads.
  SENNIT_DEVICE ReducedInput(const Params& p, Notes& notes) : p_(p), notes_(notes) {
    if (threadIdx.x != 0) return;
    turn_drawn().init();
    epoch_known().init();
    headers_checked().init();
  }

  SENNIT_DEVICE void before_balancing(int balancer) const {
    if (balancer != 1) return;
    if (gpu::lane() == 0) notes_.first = turnstile().enter();
    __syncwarp();
    const Turn turn = notes_.first;
    turn_drawn().arrive();
    epoch_known().arrive();
    Link link(p_.channel, turn.epoch, turn.healthy);
    Handshake handshake(link);
    if (turn.ticket == 0) handshake.announce();
    handshake.verify();
    if (gpu::lane() == 0) notes_.agreed = link.healthy();
    __syncwarp();
    headers_checked().arrive();
    if (turn.ticket == 0) handshake.retag_old_words();
    __syncwarp();
  }

  SENNIT_DEVICE void before_collapse() const {
    const auto get = [this](uint32_t packet) { return term(packet); };
    turn_drawn().sync();
    Turn turn = notes_.first;
    for (int round = 0; turn.healthy && turn.ticket < p_.chunks; round ^= 1) {
      Link link(p_.channel, turn.epoch, true);
      const Range chunk = p_.chunk(turn.ticket);
      send(link, chunk, get);
      if (worker() == kWorkers - 1) notes_.later[round] = turnstile().draw();  // while the packets fly
      __syncwarp();
      if constexpr (kTwoShot) TwoShot(link, p_.owners).reduce<gpu::bf16, 4>(chunk, worker(), get);
      __syncwarp();
      sm90::collapse_barrier().sync();
      turn = notes_.later[round];
    }
  }

  // Some block collapses the last token after all mixers have finished, so this covers their reads too.
  SENNIT_DEVICE void after_collapse() const {
    if (worker() == 0) turnstile().leave();
  }

  // Starts to copy the packets that `complete` will need, which have usually arrived. Their tags will tell.
  SENNIT_DEVICE void request(sm90::OwnX own) const {
    static_assert(kFusedStages == 3, "the mixers' wait must leave only the next group of copies in flight");
    if (!joined_ || !own.present) return;
    const Packet* at = packets(link(), own.element);
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i) gpu::copy_async(&notes_.requested[i][threadIdx.x], &at[i * kLanes]);
    gpu::commit_copies();
  }

  // The first tile's packets and the headers travel side by side, and neither is used without the other.
  SENNIT_DEVICE void complete(sm90::OwnX own, sm90::Stage& stage) {
    if (!joined_) learn_epoch();
    if (own.present) receive(own.element, sm90::OwnX::in(stage));
    if (!joined_) learn_verdict();
    if (!healthy_) sm90::OwnX::in(stage) = poison<gpu::Words>();
    __syncwarp();
  }

  SENNIT_DEVICE void after_mixing() {
    if (!joined_) {
      learn_epoch();
      learn_verdict();
    }
    if (!healthy_) report_fault(p_.channel);
  }

 private:
  static constexpr uint32_t kPacketValues = kPacketBytes / sizeof(gpu::bf16);
  using Briefing = gpu::Handoff<kWorkers / kLanes + 1>;  // by the balancer, of the mixers or the collapse
  SENNIT_DEVICE Briefing turn_drawn() const { return {notes_.briefings[0]}; }
  SENNIT_DEVICE Briefing epoch_known() const { return {notes_.briefings[1]}; }
  SENNIT_DEVICE Briefing headers_checked() const { return {notes_.briefings[2]}; }
  SENNIT_DEVICE static uint32_t worker() { return threadIdx.x - sm90::kFirstCollapseWarp * kLanes; }

  SENNIT_DEVICE int peer() const { return p_.channel.rank ^ 1; }
  SENNIT_DEVICE Link link() const { return {p_.channel, notes_.first.epoch, healthy_}; }

  // Each block ends by drawing a blank.
  SENNIT_DEVICE Turnstile turnstile() const { return {p_.channel, p_.chunks + gridDim.x}; }

  // A mixer thread's two packets lie a warp apart, so that each of the warp's loads takes whole sectors.
  SENNIT_DEVICE static uint32_t first_packet(uint32_t element) {
    return element / kPacketValues - gpu::lane();
  }

  SENNIT_DEVICE Payload term(uint32_t packet) const {
    const uint32_t index = packet / (2 * kLanes) * (2 * kLanes) + packet % kLanes * 2 + packet / kLanes % 2;
    return reinterpret_cast<const Payload*>(p_.x.data)[index];
  }

  SENNIT_DEVICE const Packet* packets(Link own, uint32_t element) const {
    return &own.inbox().data[(kTwoShot ? TwoShot(own, p_.owners).first_sum() : 0) + first_packet(element)];
  }

  template <class Get>
  SENNIT_DEVICE void send(Link& link, Range chunk, Get get) const {
    if constexpr (kTwoShot) {
      TwoShot(link, p_.owners).scatter<8>(chunk, worker(), get);
    } else {
      Packet* inbox = link.inbox(peer()).data;
      stream_units<8>(chunk, worker(), get,
                      [&](uint32_t packet, const Payload& payload) { link.send(inbox[packet], payload); });
    }
  }

  SENNIT_DEVICE void learn_epoch() {
    epoch_known().sync();
    healthy_ = notes_.first.healthy;
  }

  SENNIT_DEVICE void learn_verdict() {
    headers_checked().sync();
    healthy_ &= notes_.agreed;
    joined_ = true;
  }

  SENNIT_DEVICE void receive(uint32_t element, gpu::Words& staged) {
    Link own = link();
    const Packet* at = packets(own, element);
    Packet seen[2];
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i)
      seen[i] = joined_ ? notes_.requested[i][threadIdx.x] : Link::peek(at[i * kLanes]);
    Patience patience;
    while (own.healthy() && !(own.arrived(seen[0]) && own.arrived(seen[1]))) {
      const uint32_t late = first_packet(element) + (own.arrived(seen[0]) ? kLanes : 0);
      const int sender = kTwoShot ? TwoShot(own, p_.owners).owner(late) : peer();
      SENNIT_UNROLL
      for (int i = 0; i < 2; ++i) seen[i] = Link::peek(at[i * kLanes]);
      own.require(patience.lasts(p_.channel, Stage::kSecondShot, 1U << sender));
    }
    gpu::Words x = bits_as<gpu::Words>(gpu::Vector<Payload, 2>{Link::open(seen[0]), Link::open(seen[1])});
    if constexpr (!kTwoShot) {  // two terms give the same bits in either order
      Sum<gpu::bf16, gpu::Words> sum;
      sum.add(staged);
      sum.add(x);
      x = sum.rounded();
    }
    staged = x;
    healthy_ = own.healthy();
    __syncwarp();  // the lanes may have polled for different times
  }

  const Params& p_;
  Notes& notes_;
  bool joined_ = false;
  bool healthy_ = true;
};

// The peers wait for all of x, so it goes ahead of what the boundary prefetches.
SENNIT_DEVICE void prefetch(const Shards& x) {
  constexpr uint32_t kLine = 128;
  SENNIT_NO_UNROLL
  for (uint32_t line = threadIdx.x * gridDim.x + blockIdx.x; line < x.bytes / kLine;
       line += gridDim.x * sm90::kThreads) {
    gpu::prefetch_line(x.data + line * kLine);
  }
}

#define SENNIT_FUSED(name, two_shot)                                                                        \
  extern "C" __global__ void __launch_bounds__(sm90::kThreads, 1)                                           \
      comm_post_pre_sm90_##name(const __grid_constant__ Sm90FusedParams p) {                                \
    __shared__ Notes notes;                                                                                 \
    prefetch(p.exchange.x);                                                                                 \
    sm90::boundary<mhc::Source::kMix, kFusedStages>(p.boundary, ReducedInput<two_shot>(p.exchange, notes)); \
  }

SENNIT_FUSED(one_shot, false)
SENNIT_FUSED(two_shot, true)

}  // namespace sennit::comm
