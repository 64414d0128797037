// The tuned boundary's epilogue warps, which take one token at a time together, a part of its row each.
#pragma once

#include "gpu/code_order.cuh"
#include "ops/mhc/sm90/input.cuh"
#include "ops/mhc/sm90/row.cuh"
#include "ops/mhc/sm90/scheduler.cuh"

namespace sennit::mhc::sm90 {

// For all the epilogue's warps, each with its part of a collapsed row and its lanes' shares of the squares.
template <class Row, class Copy>
SENNIT_DEVICE void write_y_together(Shared& shared, const Row& row, int part, const Quad& weights,
                                    float own_squares, Copy& copy) {
  const float squares = gpu::lanes_sum(own_squares);
  if (gpu::lane() == 0) shared.mailbox.warp_squares[part] = squares;
  row.template write_y<kEpilogueWarps>(part, weights, copy, [&] {
    epilogue_barrier().sync();
    float all = 0;
    SENNIT_UNROLL
    for (const float each : shared.mailbox.warp_squares) all += each;
    return all;
  });
}

// kPlain promises that rows fit in their slots and take two passes, as in most small batches.
template <Source kSource, bool kPlain>
class Epilogue {
 public:
  SENNIT_DEVICE Epilogue(const Arguments& a, Shared& shared, int warp)
      : a_(a), p_(a.call), plan_(a.plan), shared_(shared), warp_(warp) {}

  // Every token's sums hang on the slowest work unit, so the block's consumers go first: their weights are
  // loaded before its token is, and in a small batch their first tiles get the SM to themselves.
  template <class Input>
  SENNIT_DEVICE void run(Input& input) {
    Barriers& barriers = shared_.barriers;
    TokenQueue queue(plan_);
    if (!has_own_unit(a_)) start_loading(queue.oldest, 0, p_.norm_weight != nullptr);
    input.before_epilogue();
    if (queue.oldest >= p_.tokens) return;
    if (has_own_unit(a_)) {
      gpu::barrier_wait(barriers.fn_loaded, 0);
      start_loading(queue.oldest, 0, p_.norm_weight != nullptr);
    }
    if (has_own_unit(a_) && plan_.slots == 1) gpu::barrier_wait(barriers.head_start_over, 0);

    // In place, R is held back until the token's weights have come, which shows that every work unit has
    // read the old residual.
    const bool held = kSource == Source::kMix && p_.is_in_place();
    const bool one_pass =
        !kPlain && kSource != Source::kResidual && gpu::kSame<Input, ReadyInput> && plan_.one_pass != 0;
    const auto await_weights = [&] { weights_ready(shared_).sync(); };
    for (uint32_t turn = 0; queue.oldest < p_.tokens; ++turn) {
      const uint32_t slot = turn & (plan_.slots - 1);
      const Row row(a_, shared_, slot, queue.oldest);
      token_pipeline(shared_).wait({slot, turn >> (plan_.slots - 1) & 1U});
      const typename Row::Mixes mixes(shared_.mixes[slot]);
      if (kSource != Source::kResidual && !one_pass) row.write_rows(warp_, mixes, input, held, await_weights);
      if (turn == 0 && plan_.slots == 2) start_loading(queue.newest, 1, false);

      auto copy = input.copy_of_y(queue.oldest);
      if (!held || one_pass) await_weights();
      const Quad weights = *reinterpret_cast<const Quad*>(shared_.mailbox.weights);
      const float own_squares =
          one_pass ? row.write_and_collapse(warp_, mixes, weights) : row.collapse(warp_, weights, held);
      if (queue.draws(a_)) gpu::fence_for_tma();  // which fills the slot next. From here on it is only read.
      write_y_together(shared_, row, warp_, weights, own_squares, copy);
      copy.finish();

      if (queue.ends(a_)) return;
      token_ready(shared_).sync();
      queue.advance(plan_, shared_.mailbox.next_token[turn % 2]);
      start_loading(queue.newest, slot, false);
    }
  }

 private:
  using Row = TokenRow<kSource, /*kFits=*/kPlain>;

  SENNIT_DEVICE void start_loading(uint32_t token, uint32_t slot, bool with_norm_weight) const {
    if (warp_ != kEpilogueWarps - 1 || token >= p_.tokens || !gpu::elect_one()) return;
    Row(a_, shared_, slot, token)
        .start_loading(shared_.mixes[slot], shared_.barriers.token_loaded[slot], with_norm_weight);
  }

  const Arguments& a_;
  const Params& p_;
  const Plan& plan_;
  Shared& shared_;
  int warp_;
};

// A small post_pre gets code that is short enough to be prefetched.
template <Source kSource, class Input>
SENNIT_DEVICE void run_epilogue(const Arguments& a, Shared& shared, int part, Input& input) {
  if constexpr (kSource == Source::kMix && gpu::kSame<Input, ReadyInput>) {
    SENNIT_FIRST_UNLESS (a.plan.one_pass > 0 || a.plan.slices > a.plan.cached_slices)
      return Epilogue<kSource, true>(a, shared, part).run(input);
  }
  Epilogue<kSource, false>(a, shared, part).run(input);
}

}  // namespace sennit::mhc::sm90
