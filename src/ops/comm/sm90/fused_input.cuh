// What the Hopper kernels share that have a sum over ranks inside the boundary:
//
//   the Sinkhorn warp  draws the block's first ticket, and with it the epoch, and exchanges headers.
//   a crew             draws chunks of x until none is left, and sends each and sums this rank's share of it.
//
// Why it cannot hang: sending waits for nothing, summing only for the peers' sending of the same values, and
// the boundary only for those two. Chunks are drawn in order, so one resident block on each rank can do them
// all.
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
  uint64_t ticket_drawn;  // barriers, at which the Sinkhorn warp arrives once
  uint64_t headers_checked;
  Ticket first;
  Ticket later[2];  // alternately
  bool agreed;
};

// As BlockCrew, of the warps from that one on.
template <int kFirstWarp, int kWarps, int kPieces, int kBarrier>
struct WarpCrew {
  static constexpr int kSize = kWarps * kLanes;
  static constexpr int kInFlight = kPieces;

  SENNIT_DEVICE static uint32_t worker() { return threadIdx.x - kFirstWarp * kLanes; }
  SENNIT_DEVICE static void sync() { gpu::NamedBarrier<kSize>{kBarrier}.sync(); }
  SENNIT_DEVICE static bool all(bool vote) { return gpu::NamedBarrier<kSize>{kBarrier}.all(vote); }
};

using EpilogueCrew = WarpCrew<sm90::kFirstEpilogueWarp, sm90::kEpilogueWarps, 8, sm90::kEpilogueBarrier>;
// Until they load their weights, they have the registers to keep a link busy.
using ConsumerCrew = WarpCrew<0, sm90::kConsumerWarps, 24, sm90::kEpilogueBarrier + 1>;

class FusedInput : public sm90::ReadyInput {
 public:
  // The boundary starts with a __syncthreads.
  SENNIT_DEVICE FusedInput(const Params& p, Notes& notes) : p_(p), notes_(notes) {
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

  SENNIT_DEVICE void after_consuming() {
    if (!joined_) {
      learn_epoch();
      learn_verdict();
    }
    if (!healthy_) report_fault(p_.channel);
  }

  // A token is written after its tile is projected, so this covers the reads of every work unit that counts.
  SENNIT_DEVICE void after_epilogue() {
    after_consuming();
    if (EpilogueCrew::worker() == 0) TicketCounter::leave(p_.channel);
  }

 protected:
  SENNIT_DEVICE Link link() const { return {p_.channel, notes_.first.epoch, healthy_}; }

  // Each block ends by drawing a blank.
  SENNIT_DEVICE TicketCounter counter() const { return {p_.channel, p_.chunks + gridDim.x}; }

  // Calls send(link, chunk) and reduce(link, chunk) for each chunk that the block draws.
  template <class Crew, class Send, class Reduce>
  SENNIT_DEVICE void run_chunks(Send send, Reduce reduce) const {
    gpu::barrier_wait(notes_.ticket_drawn, 0);
    Ticket ticket = notes_.first;
    for (int round = 0; ticket.healthy && ticket.number < p_.chunks; round ^= 1) {
      Link link(p_.channel, ticket.epoch, true);
      send(link, ticket.number);
      if (Crew::worker() == Crew::kSize - 1) notes_.later[round] = counter().draw();  // while the packets fly
      __syncwarp();
      reduce(link, ticket.number);
      __syncwarp();
      Crew::sync();
      ticket = notes_.later[round];
    }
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

  const Params& p_;
  Notes& notes_;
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
