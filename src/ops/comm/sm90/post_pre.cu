// The all-reduce inside the Hopper boundary. fused_input.cuh and pushed_input.cuh explain it.
#include "ops/comm/portable/two_shot.cuh"
#include "ops/comm/sm90/pushed_input.cuh"

namespace sennit::comm {

static_assert(kFusedSharedBytes + round_up<size_t>(sizeof(PushedNotes), 128) <= sm90::kMaxSharedBytes);

// A pair swaps its terms. More ranks take two shots, and every sum goes to all of them.
template <bool kPair>
struct AllReduce {
  static constexpr bool kIsPair = kPair;

  const Params& p;

  SENNIT_DEVICE const Params& params() const { return p; }

  SENNIT_DEVICE auto terms() const {
    return [x = p.operands.whole](uint32_t packet) { return payload_in(x, packet); };
  }

  SENNIT_DEVICE void send(Link& link, uint32_t chunk) const {
    if constexpr (kPair) {
      Packet* inbox = link.inbox(link.peer(0)).data;
      stream_units<8, kFusedWorkers>(
          p.chunk(chunk), EpilogueCrew::worker(), terms(),
          [&](uint32_t packet, const Payload& term) { link.send(inbox[packet], term); });
    } else {
      TwoShot(link, p.owners).scatter<8, kFusedWorkers>(p.chunk(chunk), EpilogueCrew::worker(), terms());
    }
  }

  SENNIT_DEVICE void reduce(Link& link, uint32_t chunk) const {
    TwoShot(link, p.owners)
        .reduce<gpu::bf16, 4, kFusedWorkers>(p.chunk(chunk), EpilogueCrew::worker(), terms());
  }

  SENNIT_DEVICE uint32_t first_packet(Link& link) const {
    return kPair ? 0 : TwoShot(link, p.owners).first_sum();
  }
  SENNIT_DEVICE int sender(Link& link, uint32_t packet) const {
    return TwoShot(link, p.owners).owner(packet);
  }
};

#define SENNIT_FUSED(name, is_pair)                                                                         \
  extern "C" __global__ void __launch_bounds__(sm90::kThreads, 1)                                           \
      comm_post_pre_sm90_##name(const __grid_constant__ Sm90FusedParams p) {                                \
    __shared__ PushedNotes notes;                                                                           \
    prefetch(p.exchange.operands.whole, p.exchange.operands.largest);                                       \
    sm90::boundary<mhc::Source::kMix>(p.boundary,                                                           \
                                      PushedInput(AllReduce<is_pair>{p.exchange}, p.boundary.call, notes)); \
  }

SENNIT_FUSED(one_shot, true)
SENNIT_FUSED(two_shot, false)

}  // namespace sennit::comm
