// The Hopper boundary's steps 2 to 4: from a token's sums to its mixes. Lane i owns entry i of m.
#pragma once

#include "ops/mhc/mixes.h"
#include "ops/mhc/sm90/epoch.cuh"
#include "ops/mhc/sm90/exchange.cuh"
#include "ops/mhc/sm90/scheduler.cuh"

namespace sennit::mhc::sm90 {

// Sinkhorn is one long chain, which takes a warp as long for 32 tokens as for one. So it is put off.
class CombMixes {
 public:
  SENNIT_DEVICE CombMixes(const Params& p, Backlog& backlog) : p_(p), backlog_(backlog) {}

  [[nodiscard]] SENNIT_DEVICE bool full() const { return count_ == kLanes; }

  SENNIT_DEVICE void add(uint32_t token, float own_logit) {
    const float power = expf(own_logit - gpu::lanes_max<kStreams>(own_logit));
    const float share = fmaf(power, reciprocal(gpu::lanes_sum<kStreams>(power)), p_.sinkhorn_eps);
    const uint32_t entry = gpu::lane() - 2 * kStreams;
    if (entry < kStreams * kStreams) backlog_.shares[entry][count_] = share;
    if (gpu::lane() == count_++) token_ = token;
  }

  SENNIT_DEVICE void write() {
    __syncwarp();
    if (gpu::lane() < count_) {
      float m[kStreams][kStreams];
      SENNIT_UNROLL
      for (int i = 0; i < kStreams * kStreams; ++i)
        m[i / kStreams][i % kStreams] = backlog_.shares[i][gpu::lane()];
      sinkhorn(m, p_.sinkhorn_eps, p_.sinkhorn_iters);
      float4* to = reinterpret_cast<float4*>(p_.new_comb_mix) + int64_t{token_} * kStreams;
      SENNIT_UNROLL
      for (int i = 0; i < kStreams; ++i) to[i] = {m[i][0], m[i][1], m[i][2], m[i][3]};
    }
    __syncwarp();
    count_ = 0;
  }

 private:
  const Params& p_;
  Backlog& backlog_;
  uint32_t token_ = 0;
  int count_ = 0;
};

// Gives the epilogue each token's weights, and then the token for the slot that it leaves. `y_first` says
// that they are the call's pre_mix, and that the epilogue may have them before the sums have come.
SENNIT_DEVICE void run_sinkhorn_warp(const Arguments& a, Shared& shared, bool y_first = false) {
  const Params& p = a.call;
  const int lane = gpu::lane();
  TokenQueue queue(a.plan);
  if (queue.oldest >= p.tokens) return;
  Epoch epoch(a, false);
  const float scale = lane < p.outputs ? p.scale[scale_index(lane, kStreams)] : 0;
  const float base = lane < p.outputs ? p.base[lane] : 0;
  epoch.learn();
  Receiver receiver(a, epoch.tag());
  CombMixes comb_mixes(p, shared.backlog);

  uint64_t last_handover = 0;
  for (uint32_t turn = 0; queue.oldest < p.tokens; ++turn) {
    const uint32_t token = queue.oldest;
    const int64_t at = int64_t{token} * kStreams + lane % kStreams;
    const float given = p.pre_mix != nullptr ? p.pre_mix[at] : 0;
    const auto hand_over = [&](float weight) {
      if (lane < kStreams) shared.mailbox.weights[lane] = weight;
      weights_ready(shared).arrive();
    };
    if (y_first) hand_over(given);
    float sum = receiver.receive(token);
    const bool draws = queue.draws(a);
    const uint32_t ticket = draws ? epoch.draw_token() : 0;
    const bool valid = !receiver.timed_out();
    if (!valid) sum = __uint_as_float(0x7FFFFFFFU);  // NaNs cannot pass for right

    const float inverse = projection_factor(p, gpu::from_lane(sum, kOutputs));
    const float own_logit = logit(sum, inverse, scale, base);
    const float gate = sigmoid(own_logit);
    if (turn != 0) token_ready(shared).wait(last_handover);  // the epilogue has read the last weights
    if (!y_first) hand_over(p.pre_mix != nullptr && valid ? given : gate + p.pre_eps);
    if (lane < kStreams && p.new_pre_mix != nullptr) p.new_pre_mix[at] = gate + p.pre_eps;
    if (p.new_comb_mix != nullptr) {
      if (lane / kStreams == 1) p.new_post_mix[at] = gate * p.post_scale;
      comb_mixes.add(token, own_logit);
    }

    if (queue.ends(a)) {
      queue.advance(a.plan, TokenQueue::kNone);
    } else {
      const uint32_t drawn = TokenQueue::first_drawn(a.plan) + gpu::from_lane(ticket, 0);
      queue.advance(a.plan, draws ? drawn : TokenQueue::kNone);
      if (lane == 0) shared.mailbox.next_token[turn % 2] = queue.newest;
      last_handover = token_ready(shared).arrive();
    }
    Throttle::tell(shared.mailbox, queue.newest);
    if (comb_mixes.full() || queue.oldest >= p.tokens) comb_mixes.write();
  }
}

}  // namespace sennit::mhc::sm90
