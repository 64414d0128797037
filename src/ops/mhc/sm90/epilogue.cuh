// The Hopper boundary's epilogue warps: steps 1, 5 and 6 for one whole token at a time.
#pragma once

#include "ops/mhc/sm90/output.cuh"
#include "ops/mhc/sm90/scheduler.cuh"

namespace sennit::mhc::sm90 {

// A warp owns every sixth slice and a lane eight of its columns, so a thread's part of a slot is private.
template <Source kSource, bool kRowsFit = false>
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

    for (uint32_t turn = 0; queue.oldest < p_.tokens; ++turn) {
      const uint32_t slot = turn & (plan_.slots - 1);
      token_ = queue.oldest;
      rows_ = start_of(slot) + gpu::lane();
      token_pipeline(shared_).wait({slot, turn >> (plan_.slots - 1) & 1U});
      if constexpr (kSource != Source::kResidual) write_rows(shared_.mixes[slot], input);
      if (turn == 0 && plan_.slots == 2) start_loading(queue.newest, 1, false);

      auto copy = input.copy_of_y(token_);
      if (!is_in_place()) weights_ready(shared_).sync();
      weights_ = *reinterpret_cast<const Quad*>(shared_.mailbox.weights);
      const float squares = gpu::lanes_sum(collapse_row());
      if (gpu::lane() == 0) shared_.mailbox.warp_squares[warp_] = squares;
      norm_is_wide() ? write_y<true>(copy) : write_y<false>(copy);
      copy.finish();

      if (queue.ends(a_)) return;
      if (queue.draws(a_)) gpu::fence_for_tma();  // which fills the slot next
      token_ready(shared_).sync();
      queue.advance(plan_, shared_.mailbox.next_token[turn % 2]);
      start_loading(queue.newest, slot, false);
    }
  }

 private:
  SENNIT_DEVICE static uint32_t column(int slice) { return slice * kSliceWidth + gpu::lane() * kVector; }
  SENNIT_DEVICE uint32_t pitch() const { return plan_.cached_slices * kLanes; }
  SENNIT_DEVICE Words& cached(int slice, int row) const { return rows_[row * pitch() + slice * kLanes]; }
  SENNIT_DEVICE bool is_uncached(int slice) const { return !kRowsFit && slice < plan_.slices; }
  SENNIT_DEVICE bool is_in_place() const { return kSource == Source::kMix && p_.is_in_place(); }
  SENNIT_DEVICE bool norm_is_wide() const {
    return p_.norm_weight != nullptr && p_.norm_type == Type::kFloat32;
  }

  SENNIT_DEVICE Words* start_of(uint32_t slot) const {
    return reinterpret_cast<Words*>(shared_.stages() + plan_.stages) + slot * (kStreams + 1) * pitch();
  }

  SENNIT_DEVICE Words* cached_norm_weight() const { return start_of(plan_.slots); }

  SENNIT_DEVICE uint64_t first_of_rows() const {
    return uint64_t{token_} * static_cast<uint32_t>(kStreams * p_.hidden);
  }

  SENNIT_DEVICE void start_loading(uint32_t token, uint32_t slot, bool with_norm_weight) const {
    if (warp_ != kEpilogueWarps - 1 || token >= p_.tokens || !gpu::elect_one()) return;
    auto& mixes = shared_.mixes[slot];
    const uint32_t bytes = pitch() * sizeof(Words);
    const uint32_t norm_bytes = with_norm_weight ? bytes << norm_is_wide() : 0;
    uint64_t& barrier = token_pipeline(shared_).expect(
        slot, rows_read<kSource>() * bytes + (kSource == Source::kMix ? sizeof(mixes) : 0) + norm_bytes);
    if constexpr (kSource == Source::kMix) {
      gpu::load_run(mixes, mix_row(p_, token, 0), kStreams * sizeof(Quad), barrier);
      gpu::load_run(mixes[kStreams], mix_row(p_, token, kStreams), sizeof(Quad), barrier);
    }
    SENNIT_UNROLL
    for (int row = 0; row <= kStreams; ++row) {
      if (reads_row<kSource>(row))
        gpu::load_run(start_of(slot) + row * pitch(), input_row(p_, token, row), bytes, barrier);
    }
    if (with_norm_weight) gpu::load_run(cached_norm_weight(), p_.norm_weight, norm_bytes, barrier);
  }

  // Step 1. R goes to the new residual, and replaces its inputs in the slot. In place it is held back until
  // the token's weights have come, which shows that every work unit has read the old residual.
  template <class Input>
  SENNIT_DEVICE void write_rows(const float (&slot_mixes)[kStreams + 1][kStreams], Input& input) {
    Quad mixes[kStreams + 1];
    SENNIT_UNROLL
    for (int row = 0; row <= kStreams && kSource == Source::kMix; ++row)
      mixes[row] = *reinterpret_cast<const Quad*>(slot_mixes[row]);
    gpu::bf16* to = static_cast<gpu::bf16*>(p_.new_residual) + first_of_rows() + column(warp_);
    Words rows[kStreams];
    int slice = warp_;
    const auto make = [&](auto load) {
      const Words x = input.complete({token_, column(slice)}, load(kStreams));
      input.request({token_, column(slice + kEpilogueWarps)});
      make_rows<kSource>([&](int row) { return row == kStreams ? x : load(row); },
                         [&](int row) { return mixes[row]; }, rows);
    };
    const auto store = [&] {
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) gpu::store(to + static_cast<uint32_t>(j * p_.hidden), rows[j]);
      to += kEpilogueWarps * kSliceWidth;
    };
    SENNIT_NO_UNROLL
    for (; slice < plan_.cached_slices; slice += kEpilogueWarps) {
      make([&](int row) { return cached(slice, row); });
      if (!is_in_place()) store();
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) cached(slice, j) = rows[j];
    }
    if (is_in_place()) {
      weights_ready(shared_).sync();
      to += (slice - warp_) * kSliceWidth;  // `collapse_row` stores those
    }
    SENNIT_NO_UNROLL
    for (; is_uncached(slice); slice += kEpilogueWarps) {
      make([&](int row) {
        return gpu::load_l2(input_row(p_, token_, row) + column(slice), gpu::evict_normal());
      });
      store();
    }
  }

  template <class Load>
  SENNIT_DEVICE Words collapse(Load load) const {
    float u[kVector];
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const Words stream = load(j);
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i) u[i] = fmaf(weights_[j], gpu::bf16_at(stream, i), j == 0 ? 0 : u[i]);
    }
    return pack(u);
  }

  SENNIT_DEVICE Words collapse_uncached(int slice) const {
    const gpu::bf16* own = static_cast<const gpu::bf16*>(p_.rows()) + first_of_rows() + column(slice);
    return collapse([&](int j) { return gpu::load_l2(own + j * p_.hidden, gpu::evict_normal()); });
  }

  // Caches u, and returns this thread's share of its squares.
  SENNIT_DEVICE float collapse_row() {
    float squares[2] = {};
    const auto add_squares = [&](const Words& u) {
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i)
        squares[i % 2] = fmaf(gpu::bf16_at(u, i), gpu::bf16_at(u, i), squares[i % 2]);
    };
    int slice = warp_;
    gpu::bf16* held = static_cast<gpu::bf16*>(p_.new_residual) + first_of_rows();
    SENNIT_NO_UNROLL
    for (; slice < plan_.cached_slices; slice += kEpilogueWarps) {
      Words rows[kStreams];
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) rows[j] = cached(slice, j);
      SENNIT_UNROLL
      for (int j = 0; j < kStreams && is_in_place(); ++j)
        gpu::store(held + (j * p_.hidden + column(slice)), rows[j]);
      const Words u = collapse([&](int j) { return rows[j]; });
      cached(slice, kStreams) = u;
      add_squares(u);
    }
    SENNIT_NO_UNROLL
    for (; is_uncached(slice); slice += kEpilogueWarps) add_squares(collapse_uncached(slice));
    return squares[0] + squares[1];
  }

  // Without a norm the factor and the weights are 1, which is exact.
  template <bool kWide>
  SENNIT_DEVICE Words normalize(const Words& u, float factor, const Words* norm_weight, int slice) const {
    constexpr uint32_t kOnes = 0x3F803F80;
    const Words* own = norm_weight + (column(slice) / kVector << kWide);
    const Words weight[2] = {kWide || p_.norm_weight != nullptr ? own[0] : Words{kOnes, kOnes, kOnes, kOnes},
                             kWide ? own[1] : Words{}};
    float y[kVector];
    SENNIT_UNROLL
    for (int i = 0; i < kVector; ++i) {
      y[i] = gpu::bf16_at(u, i) * factor *
             (kWide ? __uint_as_float(weight[i / 4][i % 4]) : gpu::bf16_at(weight[0], i));
    }
    return pack(y);
  }

  template <bool kWide, class Copy>
  SENNIT_DEVICE void write_y(Copy& copy) const {
    if (p_.quant == Quant::kNone) return write_y<kWide, Quant::kNone>(copy);
    if (p_.quant == Quant::kGroups128) return write_y<kWide, Quant::kGroups128>(copy);
    if (p_.quant == Quant::kGroups32Ue8m0) return write_y<kWide, Quant::kGroups32Ue8m0>(copy);
    write_y<kWide, Quant::kGroups128Ue8m0>(copy);  // in bytes or in fp32
  }

  template <bool kWide, Quant kQuant, class Copy>
  SENNIT_DEVICE void write_y(Copy& copy) const {
    RowOfY<kQuant, Copy> row(p_, token_, column(warp_), copy);
    epilogue_barrier().sync();
    float squares = 0;
    SENNIT_UNROLL
    for (const float part : shared_.mailbox.warp_squares) squares += part;
    copy.begin(squares);
    const float factor =
        p_.norm_weight == nullptr ? 1 : inverse_rms(squares, p_.hidden, p_.norm_eps) * p_.norm_scale;
    const auto cached_y = [&](int slice) {
      return normalize<kWide>(Words(cached(slice, kStreams)), factor, cached_norm_weight(), slice);
    };

    int slice = warp_;
    if constexpr (kQuant != Quant::kNone) {  // a cast is one long chain, so two run side by side
      SENNIT_NO_UNROLL
      for (; slice + kEpilogueWarps < plan_.cached_slices; slice += 2 * kEpilogueWarps)
        row.write({cached_y(slice), cached_y(slice + kEpilogueWarps)});
    }
    SENNIT_NO_UNROLL
    for (; slice < plan_.cached_slices; slice += kEpilogueWarps) row.write({cached_y(slice)});
    SENNIT_NO_UNROLL
    for (; is_uncached(slice); slice += kEpilogueWarps)
      row.write({normalize<kWide>(collapse_uncached(slice), factor, static_cast<const Words*>(p_.norm_weight),
                                  slice)});
  }

  const Arguments& a_;
  const Params& p_;
  const Plan& plan_;
  Shared& shared_;
  int warp_;
  uint32_t token_;
  Words* rows_;  // this lane's first in the token's slot
  Quad weights_;
};

}  // namespace sennit::mhc::sm90
