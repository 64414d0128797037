// An x whose terms are pushed in packets. The epilogue warps are the crew, while the consumers fetch their
// weights.
//
// Both load this rank's x as ever, and then patch it from the inbox: with two ranks they add the peer's term,
// and with more they take the owner's sum. Chunks are in the order of the tokens, so the consumers start
// while later ones are still on their way.
#pragma once

#include "ops/comm/sm90/fused_input.cuh"

namespace sennit::comm {

struct PushedNotes : Notes {
  Packet requested[2][sm90::kProducerWarp * kLanes];  // each consumer and epilogue thread's own
};

// An Exchange has send(link, chunk) and reduce(link, chunk), the first_packet(link) of what patches x, and
// the sender(link, packet) of each. kIsPair says that those are the one peer's terms.
template <class Exchange>
class PushedInput : public FusedInput {
 public:
  using OwnNotes = PushedNotes;

  SENNIT_DEVICE PushedInput(Exchange exchange, const mhc::Params& call, PushedNotes& notes)
      : FusedInput(exchange.params(), notes), exchange_(exchange), call_(call), own_notes_(notes) {}

  SENNIT_DEVICE void before_epilogue() const {
    run_chunks<EpilogueCrew>([&](Link& link, uint32_t chunk) { exchange_.send(link, chunk); },
                             [&](Link& link, uint32_t chunk) {
                               if constexpr (!Exchange::kIsPair) exchange_.reduce(link, chunk);
                             });
  }

  // The first packets and the headers travel side by side, and neither is used without the other.
  SENNIT_DEVICE Words complete(sm90::OwnX own, Words x) {
    if (!joined_) learn_epoch();
    gpu::wait_for_copies<0>();
    if (is_present(own)) x = patch(x, receive(piece(own)));
    __syncwarp();  // the lanes may have polled for different times
    if (!joined_) learn_verdict();
    return healthy_ ? x : poison<Words>();
  }

  // Starts to copy the packets that `complete` will need, which have usually arrived. Their tags will tell.
  SENNIT_DEVICE void request(sm90::OwnX own) {
    if (!is_present(own)) return;
    requested_ = piece(own);
    const Packet* at = packets(link(), requested_);
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i) gpu::copy_async(&own_notes_.requested[i][threadIdx.x], &at[i * kSpanPackets]);
    gpu::commit_copies();
  }

  SENNIT_DEVICE void after_consuming() {
    gpu::wait_for_copies<0>();
    FusedInput::after_consuming();
  }

  SENNIT_DEVICE void after_epilogue() {
    gpu::wait_for_copies<0>();
    FusedInput::after_epilogue();
  }

 private:
  SENNIT_DEVICE bool is_present(sm90::OwnX own) const {
    return own.token < call_.tokens && own.column < call_.hidden;
  }
  SENNIT_DEVICE uint32_t piece(sm90::OwnX own) const {
    return (own.token * call_.hidden + own.column) / sm90::kVector;
  }

  SENNIT_DEVICE const Packet* packets(Link own, uint32_t piece) const {
    return &own.inbox().data[exchange_.first_packet(own) + packet_of(piece)];
  }

  SENNIT_DEVICE Words receive(uint32_t piece) {
    Link own = link();
    const Packet* at = packets(own, piece);
    Packet seen[2];
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i)
      seen[i] = requested_ == piece ? own_notes_.requested[i][threadIdx.x] : Link::peek(at[i * kSpanPackets]);
    PeerWait wait;
    while (own.healthy() && !(own.arrived(seen[0]) && own.arrived(seen[1]))) {
      const uint32_t late = packet_of(piece, own.arrived(seen[0]) ? 1 : 0);
      const int sender = Exchange::kIsPair ? own.peer(0) : exchange_.sender(own, late);
      SENNIT_UNROLL
      for (int i = 0; i < 2; ++i) seen[i] = Link::peek(at[i * kSpanPackets]);
      own.require(wait.keep_waiting({p_.channel, Stage::kSecondShot, 1U << sender}));
    }
    healthy_ = own.healthy();
    return open_piece(seen);
  }

  SENNIT_DEVICE static Words patch(const Words& own_term, const Words& received) {
    if constexpr (!Exchange::kIsPair) return received;
    Sum<gpu::bf16, Words> sum;  // two terms give the same bits in either order
    sum.add(own_term);
    sum.add(received);
    return sum.rounded();
  }

  Exchange exchange_;
  const mhc::Params& call_;
  PushedNotes& own_notes_;
  uint32_t requested_ = UINT32_MAX;  // the piece whose packets are in the notes
};

}  // namespace sennit::comm
