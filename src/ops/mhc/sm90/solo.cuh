// The tuned boundary's epilogue for short rows: each warp takes whole tokens by itself.
//
// A token's way through a block is a chain of trips to L2, some 2 µs long whatever its width. The team of
// epilogue.cuh has two tokens in hand, which covers that only where a row takes as long to move. Here the
// Sinkhorn warp and the epilogue's have one each, and do for it all that those roles do, with the same bits.
#pragma once

#include "ops/mhc/sm90/input.cuh"
#include "ops/mhc/sm90/row.cuh"
#include "ops/mhc/sm90/sinkhorn.cuh"

namespace sennit::mhc::sm90 {

template <Source kSource>
class SoloWarp {
 public:
  SENNIT_DEVICE SoloWarp(const Arguments& a, Shared& shared, uint32_t slot)
      : a_(a), p_(a.call), shared_(shared), slot_(slot), desk_(shared.desks(a.plan)[slot]) {}

  // For all kSoloWarps of them, after the previous kernel has finished.
  SENNIT_DEVICE void run() {
    if (first_token() >= p_.tokens) return;
    share_epoch();
    uint32_t token = first_token() + slot_ * gridDim.x;
    if (slot_ >= a_.plan.slots || token >= p_.tokens) return;
    if (has_own_unit(a_)) gpu::barrier_wait(shared_.barriers.fn_loaded, 0);  // through the slots, maybe
    if (gpu::lane() == 0) gpu::barrier_init(desk_.loaded, 1);

    const OwnMix own(p_);
    Receiver receiver(a_, shared_.mailbox.tag);
    CombMixes comb_mixes(p_, desk_.backlog);
    for (uint32_t turn = 0; token < p_.tokens; ++turn) {
      const Row row(a_, shared_, slot_, token);
      const bool leads = turn == 0 && slot_ == 0;
      if (a_.plan.loads_early != 0) start_loading(row, leads);
      receiver.await_quietly(token);
      if (a_.plan.loads_early == 0) start_loading(row, leads);

      const uint32_t first_drawn = TokenQueue::first_drawn(a_.plan);
      const uint32_t ticket = first_drawn < p_.tokens ? draw_token() : 0;
      const float weight = mix(token, own, receiver, comb_mixes);
      token = first_drawn < p_.tokens ? first_drawn + gpu::from_lane(ticket, 0) : TokenQueue::kNone;
      if (comb_mixes.full() || token >= p_.tokens) comb_mixes.write();  // while the row is on its way

      gpu::barrier_wait(desk_.loaded, turn % 2);
      if (leads) gpu::barrier_arrive(shared_.barriers.norm_weight_loaded);
      finish(row, weight);
      Throttle::tell(shared_.mailbox, token);
    }
  }

 private:
  using Row = TokenRow<kSource, /*kFits=*/true>;

  // One warp reads it, so that the launch has no more arrivals than the team's.
  SENNIT_DEVICE void share_epoch() const {
    Epoch epoch(a_, false, slot_ == 0);
    epoch.learn();
    if (slot_ == 0 && gpu::lane() == 0) shared_.mailbox.tag = epoch.tag();
    weights_ready(shared_).sync();
  }

  SENNIT_DEVICE uint32_t draw_token() const {
    Epoch epoch(a_, false, /*arrives=*/false);
    epoch.adopt(shared_.mailbox.tag);
    return epoch.draw_token();
  }

  SENNIT_DEVICE void start_loading(const Row& row, bool leads) const {
    gpu::fence_for_tma();
    __syncwarp();
    if (gpu::elect_one()) row.start_loading(desk_.mixes, desk_.loaded, leads && p_.norm_weight != nullptr);
  }

  // Steps 2 to 4. Returns the collapse's weights, in the first lanes.
  SENNIT_DEVICE float mix(uint32_t token, const OwnMix& own, Receiver& receiver,
                          CombMixes& comb_mixes) const {
    const float given = own.given_weight(token);
    const float sum = receiver.template receive<kMaxSoloHidden / kSliceWidth>(token);
    const Gate gate = own.gate(sum, receiver.timed_out());
    own.store(token, gate, comb_mixes);
    return own.weight(gate, given, receiver.timed_out());
  }

  // The sums have come, so every work unit has read the old residual, and R may replace it at once.
  SENNIT_DEVICE void finish(const Row& row, float weight) const {
    const typename Row::Mixes mixes(desk_.mixes);
    const Quad weights{gpu::from_lane(weight, 0), gpu::from_lane(weight, 1), gpu::from_lane(weight, 2),
                       gpu::from_lane(weight, 3)};
    float squares = 0;
    SENNIT_NO_UNROLL
    for (int part = 0; part < min(a_.plan.slices, kEpilogueWarps); ++part)
      squares += gpu::lanes_sum(row.write_and_collapse(part, mixes, weights));
    gpu::barrier_wait(shared_.barriers.norm_weight_loaded, 0);
    NoCopy copy;
    SENNIT_NO_UNROLL
    for (int part = 0; part < kLeastPartsOfY; ++part)
      row.template write_y<kLeastPartsOfY>(part, weights, copy, [&] { return squares; });
  }

  const Arguments& a_;
  const Params& p_;
  Shared& shared_;
  uint32_t slot_;
  Desk& desk_;
};

}  // namespace sennit::mhc::sm90
