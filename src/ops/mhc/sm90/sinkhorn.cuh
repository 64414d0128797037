// The tuned boundary's steps 2 to 4: from a token's sums to its mixes. Lane i owns entry i of m.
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
    if (entry == 0) backlog_.tokens[count_] = token;
    ++count_;
  }

  SENNIT_DEVICE void write() {
    __syncwarp();
    if (gpu::lane() < count_) {
      float m[kStreams][kStreams];
      SENNIT_UNROLL
      for (int i = 0; i < kStreams * kStreams; ++i)
        m[i / kStreams][i % kStreams] = backlog_.shares[i][gpu::lane()];
      float4* to =
          reinterpret_cast<float4*>(p_.new_comb_mix) + int64_t{backlog_.tokens[gpu::lane()]} * kStreams;
      sinkhorn(m, p_.sinkhorn_eps, p_.sinkhorn_iters);
      SENNIT_UNROLL
      for (int i = 0; i < kStreams; ++i) to[i] = {m[i][0], m[i][1], m[i][2], m[i][3]};
    }
    __syncwarp();
    count_ = 0;
  }

 private:
  const Params& p_;
  Backlog& backlog_;
  int count_ = 0;
};

struct Gate {
  float logit;
  float value;
};

// This lane's entry of m, for any token. After a wait that ran out all is NaN, which cannot pass for right.
class OwnMix {
 public:
  SENNIT_DEVICE explicit OwnMix(const Params& p)
      : p_(p),
        scale_(gpu::lane() < p.outputs ? p.scale[scale_index(gpu::lane(), kStreams)] : 0),
        base_(gpu::lane() < p.outputs ? p.base[gpu::lane()] : 0) {}

  SENNIT_DEVICE float given_weight(uint32_t token) const {
    return p_.pre_mix != nullptr ? p_.pre_mix[at(token)] : 0;
  }

  // `sum` is Receiver::receive's.
  SENNIT_DEVICE Gate gate(float sum, bool timed_out) const {
    if (timed_out) sum = __uint_as_float(0x7FFFFFFFU);
    const float own_logit = logit(sum, projection_factor(p_, gpu::from_lane(sum, kOutputs)), scale_, base_);
    return {own_logit, sigmoid(own_logit)};
  }

  // The collapse's, in the first lanes.
  SENNIT_DEVICE float weight(Gate gate, float given, bool timed_out) const {
    return p_.pre_mix != nullptr && !timed_out ? given : gate.value + p_.pre_eps;
  }

  SENNIT_DEVICE void store(uint32_t token, Gate gate, CombMixes& comb_mixes) const {
    if (gpu::lane() < kStreams && p_.new_pre_mix != nullptr)
      p_.new_pre_mix[at(token)] = gate.value + p_.pre_eps;
    if (p_.new_comb_mix == nullptr) return;
    if (gpu::lane() / kStreams == 1) p_.new_post_mix[at(token)] = gate.value * p_.post_scale;
    comb_mixes.add(token, gate.logit);
  }

 private:
  SENNIT_DEVICE static int64_t at(uint32_t token) {
    return int64_t{token} * kStreams + gpu::lane() % kStreams;
  }

  const Params& p_;
  float scale_;
  float base_;
};

// A token's weights, from the first lanes to the epilogue.
SENNIT_DEVICE void hand_over(Shared& shared, float weight) {
  if (gpu::lane() < kStreams) shared.mailbox.weights[gpu::lane()] = weight;
  weights_ready(shared).arrive();
}

// Gives the epilogue each token's weights, and then the token for the slot that it leaves.
SENNIT_DEVICE void run_sinkhorn_warp(const Arguments& a, Shared& shared) {
  const Params& p = a.call;
  TokenQueue queue(a.plan);
  if (queue.oldest >= p.tokens) return;
  Epoch epoch(a, false);
  const OwnMix own(p);
  epoch.learn();
  Receiver receiver(a, epoch.tag());
  CombMixes comb_mixes(p, shared.backlog);

  for (uint32_t turn = 0; queue.oldest < p.tokens; ++turn) {
    const uint32_t token = queue.oldest;
    const float given = own.given_weight(token);
    if (receiver.is_patient()) receiver.await_quietly(token);
    const bool draws = queue.draws(a);
    uint32_t ticket = draws && receiver.is_patient() ? epoch.draw_token() : 0;  // beside the sums' loads
    const float sum = receiver.receive(token);
    if (draws && !receiver.is_patient()) ticket = epoch.draw_token();

    const Gate gate = own.gate(sum, receiver.timed_out());
    // The epilogue has read the last weights.
    if (turn != 0) gpu::barrier_wait(shared.barriers.token_ready, (turn - 1) % 2);
    hand_over(shared, own.weight(gate, given, receiver.timed_out()));
    own.store(token, gate, comb_mixes);

    if (queue.ends(a)) {
      queue.advance(a.plan, TokenQueue::kNone);
    } else {
      const uint32_t drawn = TokenQueue::first_drawn(a.plan) + gpu::from_lane(ticket, 0);
      queue.advance(a.plan, draws ? drawn : TokenQueue::kNone);
      if (gpu::lane() == 0) shared.mailbox.next_token[turn % 2] = queue.newest;
      token_ready(shared).arrive();
    }
    Throttle::tell(shared.mailbox, queue.newest);
    if (comb_mixes.full() || queue.oldest >= p.tokens) comb_mixes.write();
  }
}

}  // namespace sennit::mhc::sm90
