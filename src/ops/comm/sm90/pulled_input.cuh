// A sharded boundary's x, when it is too large for packets. The consumers are the crew, before they fetch
// their weights. They leave the sum in the scratch buffer, which is the boundary's x, and that runs at its
// own speed once every chunk is there.
#pragma once

#include "ops/comm/portable/scatter.cuh"
#include "ops/comm/sm90/fused_input.cuh"

namespace sennit::comm {

struct PulledNotes : Notes {
  uint64_t x_awaited;  // a barrier
  bool x_has_come;
};

class PulledInput : public FusedInput {
 public:
  using OwnNotes = PulledNotes;

  SENNIT_DEVICE PulledInput(const ShardedExchange& e, const mhc::Params& /*call*/, PulledNotes& notes)
      : FusedInput(e.scatter, notes), e_(e), own_notes_(notes) {
    if (threadIdx.x == 0) gpu::barrier_init(notes.x_awaited, 1);
  }

  static constexpr bool kWarmsL2 = false;  // that would hold up the exchange, which may also evict it again

  SENNIT_DEVICE void before_consuming() const {
    gpu::pdl_wait();
    run_chunks<ConsumerCrew>(
        [&](Link& link, uint32_t chunk) { Scatter<ConsumerCrew>(e_, link, chunk).stage(); },
        [&](Link& link, uint32_t chunk) {
          Piece* sums = reinterpret_cast<Piece*>(p_.operands.own.data);
          Scatter<ConsumerCrew>(e_, link, chunk).reduce_staged<gpu::bf16>(sums);
          ConsumerCrew::sync();
          if (ConsumerCrew::worker() != 0) return;
          gpu::release_fence();
          link.send(summed(link, chunk), {});
        });
  }

  SENNIT_DEVICE void before_tokens() {
    learn_epoch();
    Link own = link();
    SENNIT_NO_UNROLL
    for (uint32_t chunk = EpilogueCrew::worker(); chunk < p_.chunks; chunk += EpilogueCrew::kSize)
      own.await_flag(summed(own, chunk), Stage::kSecondShot, own.rank());
    __syncwarp();
    const bool has_come = EpilogueCrew::all(own.healthy());
    if (EpilogueCrew::worker() == 0) {
      own_notes_.x_has_come = has_come;
      gpu::barrier_arrive(own_notes_.x_awaited);
    }
    __syncwarp();
    gpu::fence_global_for_tma();
  }

  SENNIT_DEVICE void before_tiles() const {
    gpu::barrier_wait(own_notes_.x_awaited, 0);
    gpu::fence_global_for_tma();
  }

  SENNIT_DEVICE Words complete(sm90::OwnX /*own*/, const Words& x) {
    if (!joined_) join();
    return healthy_ ? x : poison<Words>();
  }

  SENNIT_DEVICE void after_consuming() {
    if (!joined_) join();
    FusedInput::after_consuming();
  }

 private:
  // A rank's own place among a chunk's flags is free.
  SENNIT_DEVICE static Packet& summed(const Link& link, uint32_t chunk) {
    return link.inbox().flags[0][chunk][link.rank()];
  }

  SENNIT_DEVICE void join() {
    gpu::barrier_wait(own_notes_.x_awaited, 0);
    healthy_ = own_notes_.x_has_come;
    learn_verdict();
  }

  const ShardedExchange& e_;
  PulledNotes& own_notes_;
};

}  // namespace sennit::comm
