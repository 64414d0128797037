// A sum over ranks inside the Hopper boundary. The exchange runs on warps that would be idle, while the
// consumers fetch their weights:
//
//   the Sinkhorn warp  draws the block's first ticket, and with it the epoch, and exchanges headers.
//   epilogue warps     draw chunks of x and send them. With more than two ranks they also sum their share
//                      of each, into packets. Only when none is left do they start on their tokens.
//
// Consumers and epilogue warps load this rank's x as ever, and then patch it from the inbox: with two ranks
// they add the peer's term, and with more they take the owner's sum.
//
// Why it cannot hang: sending waits for nothing, summing only for the peers' sending of the same chunk, and
// patching only for those two. Chunks are drawn in order, so one resident block on each rank can do them all.
// That is also the order of the tokens, so the consumers start while later chunks are still on their way.
#pragma once

#include "ops/comm/portable/epoch.cuh"
#include "ops/comm/portable/handshake.cuh"
#include "ops/comm/portable/pieces.cuh"
#include "ops/mhc/sm90/boundary.cuh"

namespace sennit::comm {

namespace sm90 = mhc::sm90;
using gpu::kLanes;
using gpu::Words;

struct Notes {
  Packet requested[2][sm90::kProducerWarp * kLanes];  // each consumer and epilogue thread's own
  uint64_t ticket_drawn;                              // barriers, at which the Sinkhorn warp arrives once
  uint64_t headers_checked;
  Ticket first;
  Ticket later[2];  // alternately
  bool agreed;
};

static_assert(kFusedSharedBytes + round_up<size_t>(sizeof(Notes), 128) <= sm90::kMaxSharedBytes);

SENNIT_DEVICE uint32_t epilogue_worker() { return threadIdx.x - sm90::kFirstEpilogueWarp * kLanes; }

// An Exchange has send(link, chunk) and reduce(link, chunk) for the epilogue warps, the first_packet(link) of
// what patches x, and the sender(link, packet) of each. kIsPair says that those are the one peer's terms.
template <class Exchange>
class ReducedInput {
 public:
  // The boundary starts with a __syncthreads.
  SENNIT_DEVICE ReducedInput(Exchange exchange, const Params& p, const mhc::Params& call, Notes& notes)
      : exchange_(exchange), p_(p), call_(call), notes_(notes) {
    if (threadIdx.x != 0) return;
    gpu::barrier_init(notes.ticket_drawn, kLanes);
    gpu::barrier_init(notes.headers_checked, kLanes);
  }

  SENNIT_DEVICE void before_sinkhorn() const {
    if (gpu::lane() == 0) notes_.first = counter().enter();
    __syncwarp();
    const Ticket ticket = notes_.first;
    gpu::barrier_arrive(notes_.ticket_drawn);
    Link link(p_.channel, ticket.epoch, ticket.healthy);
    Handshake handshake(link, ticket.skipped);
    if (ticket.number == 0) handshake.announce();
    handshake.verify();
    if (gpu::lane() == 0) notes_.agreed = link.healthy();
    __syncwarp();
    gpu::barrier_arrive(notes_.headers_checked);
    if (ticket.number == 0) handshake.retag_old_words();
    __syncwarp();
  }

  SENNIT_DEVICE void before_epilogue() const {
    gpu::barrier_wait(notes_.ticket_drawn, 0);
    Ticket ticket = notes_.first;
    for (int round = 0; ticket.healthy && ticket.number < p_.chunks; round ^= 1) {
      Link link(p_.channel, ticket.epoch, true);
      exchange_.send(link, ticket.number);
      if (epilogue_worker() == kFusedWorkers - 1)
        notes_.later[round] = counter().draw();  // while the packets fly
      __syncwarp();
      if constexpr (!Exchange::kIsPair) exchange_.reduce(link, ticket.number);
      __syncwarp();
      sm90::epilogue_barrier().sync();
      ticket = notes_.later[round];
    }
  }

  // The first packets and the headers travel side by side, and neither is used without the other.
  SENNIT_DEVICE Words complete(sm90::OwnX own, Words x) {
    if (!joined_) learn_epoch();
    gpu::wait_for_copies<0>();
    if (is_present(own)) x = receive(element(own), x);
    __syncwarp();  // the lanes may have polled for different times
    if (!joined_) learn_verdict();
    return healthy_ ? x : poison<Words>();
  }

  // Starts to copy the packets that `complete` will need, which have usually arrived. Their tags will tell.
  SENNIT_DEVICE void request(sm90::OwnX own) {
    if (!is_present(own)) return;
    requested_ = element(own);
    const Packet* at = packets(link(), requested_);
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i) gpu::copy_async(&notes_.requested[i][threadIdx.x], &at[i * kLanes]);
    gpu::commit_copies();
  }

  SENNIT_DEVICE void after_token(uint32_t /*token*/) {}

  SENNIT_DEVICE void after_consuming() {
    gpu::wait_for_copies<0>();
    if (!joined_) {
      learn_epoch();
      learn_verdict();
    }
    if (!healthy_) report_fault(p_.channel);
  }

  // A token is written after its tile is projected, so this covers the reads of every work unit that counts.
  SENNIT_DEVICE void after_epilogue() {
    after_consuming();
    if (epilogue_worker() == 0) counter().leave();
  }

 protected:
  SENNIT_DEVICE Link link() const { return {p_.channel, notes_.first.epoch, healthy_}; }

  // Each block ends by drawing a blank.
  SENNIT_DEVICE TicketCounter counter() const { return {p_.channel, p_.chunks + gridDim.x}; }

 private:
  SENNIT_DEVICE bool is_present(sm90::OwnX own) const {
    return own.token < call_.tokens && own.column < call_.hidden;
  }
  SENNIT_DEVICE uint32_t element(sm90::OwnX own) const { return own.token * call_.hidden + own.column; }

  SENNIT_DEVICE const Packet* packets(Link own, uint32_t element) const {
    return &own.inbox().data[exchange_.first_packet(own) + packet_of(element / sm90::kVector)];
  }

  SENNIT_DEVICE void learn_epoch() {
    gpu::barrier_wait(notes_.ticket_drawn, 0);
    healthy_ = notes_.first.healthy;
  }

  SENNIT_DEVICE void learn_verdict() {
    gpu::barrier_wait(notes_.headers_checked, 0);
    healthy_ &= notes_.agreed;
    joined_ = true;
  }

  SENNIT_DEVICE Words receive(uint32_t element, const Words& own_term) {
    Link own = link();
    const Packet* at = packets(own, element);
    Packet seen[2];
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i)
      seen[i] = requested_ == element ? notes_.requested[i][threadIdx.x] : Link::peek(at[i * kLanes]);
    PeerWait wait;
    while (own.healthy() && !(own.arrived(seen[0]) && own.arrived(seen[1]))) {
      const uint32_t late = packet_of(element / sm90::kVector, own.arrived(seen[0]) ? 1 : 0);
      const int sender = Exchange::kIsPair ? own.peer(0) : exchange_.sender(own, late);
      SENNIT_UNROLL
      for (int i = 0; i < 2; ++i) seen[i] = Link::peek(at[i * kLanes]);
      own.require(wait.keep_waiting({p_.channel, Stage::kSecondShot, 1U << sender}));
    }
    healthy_ = own.healthy();
    const Words x = open_piece(seen);
    if constexpr (!Exchange::kIsPair) return x;
    Sum<gpu::bf16, Words> sum;  // two terms give the same bits in either order
    sum.add(own_term);
    sum.add(x);
    return sum.rounded();
  }

  Exchange exchange_;
  const Params& p_;
  const mhc::Params& call_;
  Notes& notes_;
  uint32_t requested_ = UINT32_MAX;  // the element whose packets are in the notes
  bool joined_ = false;
  bool healthy_ = true;
};

// The peers wait for all of x, so it goes ahead of what the boundary prefetches.
SENNIT_DEVICE void prefetch(const uint8_t* x, uint32_t bytes) {
  constexpr uint32_t kLine = 128;
  SENNIT_NO_UNROLL
  for (uint32_t line = threadIdx.x * gridDim.x + blockIdx.x; line < bytes / kLine;
       line += gridDim.x * sm90::kThreads) {
    gpu::prefetch_line(x + line * kLine);
  }
}

}  // namespace sennit::comm
