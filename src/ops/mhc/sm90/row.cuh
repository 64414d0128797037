// Steps 1, 5 and 6 for one token, whose inputs lie in a slot of shared memory.
#pragma once

#include "gpu/code_order.cuh"
#include "gpu/pipeline.cuh"
#include "ops/mhc/sm90/output.cuh"

namespace sennit::mhc::sm90 {

using SlotMixes = float[kStreams + 1][kStreams];

// Of kParts, a part is every kParts-th slice. A warp does a part at a time and a lane eight columns of each
// slice, so a thread's share of a slot is private. Without kFits, the slices that the slot has no room for
// are fetched each time that they are needed.
template <Source kSource, bool kFits>
class TokenRow {
 public:
  // A slot's, in registers.
  struct Mixes {
    Quad rows[kStreams + 1];

    SENNIT_DEVICE explicit Mixes(const SlotMixes& cached) {
      SENNIT_UNROLL
      for (int row = 0; row <= kStreams && kSource == Source::kMix; ++row)
        rows[row] = *reinterpret_cast<const Quad*>(cached[row]);
    }

    SENNIT_DEVICE Quad operator()(int row) const { return rows[row]; }
  };

  SENNIT_DEVICE TokenRow(const Arguments& a, Shared& shared, uint32_t slot, uint32_t token)
      : p_(a.call),
        plan_(a.plan),
        slots_(reinterpret_cast<Words*>(shared.stages() + a.plan.stages)),
        token_(token),
        rows_(start_of(slot)) {}

  // By one thread, which arrives at `barrier`. The norm's weight serves every slot.
  SENNIT_DEVICE void start_loading(SlotMixes& mixes, uint64_t& barrier, bool with_norm_weight) const {
    const uint32_t bytes = plan_.cached_columns * sizeof(Element);
    const uint32_t norm_bytes = with_norm_weight ? norm_weight_bytes() : 0;
    gpu::barrier_expect(
        barrier, rows_read<kSource>() * bytes + (kSource == Source::kMix ? sizeof(mixes) : 0) + norm_bytes);
    if constexpr (kSource == Source::kMix) {
      gpu::load_run(mixes, mix_row(p_, token_, 0), kStreams * sizeof(Quad), barrier);
      gpu::load_run(mixes[kStreams], mix_row(p_, token_, kStreams), sizeof(Quad), barrier);
    }
    SENNIT_UNROLL
    for (int row = 0; row <= kStreams; ++row) {
      if (reads_row<kSource>(row))
        gpu::load_run(rows_ + row * pitch(), input_row(p_, token_, row), bytes, barrier);
    }
    if (with_norm_weight) gpu::load_run(cached_norm_weight(), p_.norm_weight, norm_bytes, barrier);
  }

  // Step 1. R goes to the new residual, and replaces its inputs in the slot. If it is `held`, nothing is
  // stored before release() has returned, and `collapse` stores what the slot has.
  template <class Input, class Release>
  SENNIT_DEVICE void write_rows(int part, const Mixes& mixes, Input& input, bool held,
                                Release release) const {
    Element* to = new_rows();
    Words rows[kStreams];
    uint32_t column = first_column(part);
    const auto make = [&](auto load) {
      const Words x = input.complete({token_, column}, load(kStreams));
      input.request({token_, column + kPartStep});
      make_rows<kSource>([&](int row) { return row == kStreams ? x : load(row); }, mixes, rows);
    };
    SENNIT_NO_UNROLL
    for (; column < plan_.cached_columns; column += kPartStep) {
      make([&](int row) { return cached(column, row); });
      if (!held) store_rows(to + column, rows);
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) cached(column, j) = rows[j];
    }
    if (held) release();
    SENNIT_NO_UNROLL
    for (; is_uncached(column); column += kPartStep) {
      make([&](int row) { return gpu::load_l2(input_row(p_, token_, row) + column, gpu::evict_normal()); });
      store_rows(to + column, rows);
    }
  }

  // Caches u, and returns this lane's share of the part's squares. The parts fix the order of that sum.
  SENNIT_DEVICE float collapse(int part, const Quad& weights, bool held) const {
    Squares squares;
    uint32_t column = first_column(part);
    SENNIT_NO_UNROLL
    for (; column < plan_.cached_columns; column += kPartStep) {
      Words rows[kStreams];
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) rows[j] = cached(column, j);
      if (held) store_rows(new_rows() + column, rows);
      squares.add(cache_u(column, weights, rows));
    }
    SENNIT_NO_UNROLL
    for (; is_uncached(column); column += kPartStep) squares.add(collapse_uncached(column, weights));
    return squares.sum();
  }

  // write_rows and then collapse, in one pass, for a row that fits and an x that is ready.
  SENNIT_DEVICE float write_and_collapse(int part, const Mixes& mixes, const Quad& weights) const {
    Squares squares;
    Element* to = new_rows();
    SENNIT_NO_UNROLL
    for (uint32_t column = first_column(part); column < plan_.cached_columns; column += kPartStep) {
      Words rows[kStreams];
      make_rows<kSource>([&](int row) { return cached(column, row); }, mixes, rows);
      if (kSource != Source::kResidual) store_rows(to + column, rows);
      squares.add(cache_u(column, weights, rows));
    }
    return squares.sum();
  }

  // all_squares() gives those of the whole of u, and may wait for them.
  template <int kParts, class Copy, class AllSquares>
  SENNIT_DEVICE void write_y(int part, const Quad& weights, Copy& copy, AllSquares all_squares) const {
    const auto with_cast = [&]<Quant kQuant> { write_y<kParts, kQuant>(part, weights, copy, all_squares); };
    SENNIT_FIRST_UNLESS (p_.quant > Quant::kNone) return with_cast.template operator()<Quant::kNone>();
    if (p_.quant == Quant::kGroups32Ue8m0) return with_cast.template operator()<Quant::kGroups32Ue8m0>();
    if (p_.quant == Quant::kGroups128) return with_cast.template operator()<Quant::kGroups128>();
    with_cast.template operator()<Quant::kGroups128Ue8m0>();  // in bytes or in fp32
  }

 private:
  static constexpr uint32_t kPartStep = kEpilogueWarps * kSliceWidth;

  struct Squares {
    float chains[2] = {};

    SENNIT_DEVICE void add(const Words& u) {
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i) chains[i % 2] = fmaf(element(u, i), element(u, i), chains[i % 2]);
    }

    SENNIT_DEVICE float sum() const { return chains[0] + chains[1]; }
  };

  SENNIT_DEVICE static uint32_t first_column(int part) { return part * kSliceWidth + gpu::lane() * kVector; }
  SENNIT_DEVICE uint32_t pitch() const { return plan_.cached_slices * gpu::kLanes; }
  SENNIT_DEVICE Words* start_of(uint32_t slot) const { return slots_ + slot * (kStreams + 1) * pitch(); }
  SENNIT_DEVICE Words& cached(uint32_t column, int row) const {
    return reinterpret_cast<Words&>(reinterpret_cast<Element*>(rows_ + row * pitch())[column]);
  }
  SENNIT_DEVICE bool is_uncached(uint32_t column) const { return !kFits && column < p_.hidden; }

  SENNIT_DEVICE Words* cached_norm_weight() const { return start_of(plan_.slots); }
  SENNIT_DEVICE bool norm_is_wide() const {
    return p_.norm_weight != nullptr && p_.norm_type == Type::kFloat32;
  }
  SENNIT_DEVICE uint32_t norm_weight_bytes() const {
    return plan_.cached_columns * sizeof(Element) << norm_is_wide();
  }

  SENNIT_DEVICE uint64_t first_of_rows() const {
    return uint64_t{token_} * static_cast<uint32_t>(kStreams * p_.hidden);
  }

  SENNIT_DEVICE Element* new_rows() const { return static_cast<Element*>(p_.new_residual) + first_of_rows(); }

  SENNIT_DEVICE void store_rows(Element* to, const Words (&rows)[kStreams]) const {
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) gpu::store(to + static_cast<uint32_t>(j * p_.hidden), rows[j]);
  }

  template <class Load>
  SENNIT_DEVICE static Words weigh(const Quad& weights, Load load) {
    float u[kVector];
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const Words stream = load(j);
      SENNIT_UNROLL
      for (int i = 0; i < kVector; ++i) u[i] = fmaf(weights[j], element(stream, i), j == 0 ? 0 : u[i]);
    }
    return pack(u);
  }

  SENNIT_DEVICE Words cache_u(uint32_t column, const Quad& weights, const Words (&rows)[kStreams]) const {
    const Words u = weigh(weights, [&](int j) { return rows[j]; });
    cached(column, kStreams) = u;
    return u;
  }

  SENNIT_DEVICE Words collapse_uncached(uint32_t column, const Quad& weights) const {
    const Element* own = static_cast<const Element*>(p_.rows()) + first_of_rows() + column;
    return weigh(weights, [&](int j) { return gpu::load_l2(own + j * p_.hidden, gpu::evict_normal()); });
  }

  // Without a norm the factor and the weights are 1, which is exact.
  SENNIT_DEVICE Words normalize(const Words& u, float factor, const void* norm_weight,
                                uint32_t column) const {
    constexpr uint32_t kOnes = kIsFp16 ? 0x3C003C00 : 0x3F803F80;
    const bool wide = norm_is_wide();
    const Words* own =
        reinterpret_cast<const Words*>(static_cast<const Element*>(norm_weight) + (column << wide));
    const Words first = p_.norm_weight != nullptr ? own[0] : Words{kOnes, kOnes, kOnes, kOnes};
    const Words second = wide ? own[1] : Words{};
    float y[kVector];
    SENNIT_UNROLL
    for (int i = 0; i < kVector; ++i)
      y[i] = element(u, i) * factor *
             (wide ? __uint_as_float((i < 4 ? first : second)[i % 4]) : element(first, i));
    return pack(y);
  }

  // A cast needs every lane, so those past the end of the row go along, and `row` ignores their values.
  template <int kParts, Quant kQuant, class Copy, class AllSquares>
  SENNIT_DEVICE void write_y(int part, const Quad& weights, Copy& copy, AllSquares all_squares) const {
    RowOfY<kParts, kQuant, Copy> row(p_, token_, first_column(part), copy);
    const float squares = all_squares();
    copy.begin(squares);
    const float factor =
        p_.norm_weight == nullptr ? 1 : inverse_rms(squares, p_.hidden, p_.norm_eps) * p_.norm_scale;
    const auto cached_y = [&](int slice) {
      const uint32_t column = first_column(slice);
      return normalize(Words(cached(column, kStreams)), factor, cached_norm_weight(), column);
    };

    int slice = part;
    if constexpr (kQuant != Quant::kNone) {  // a cast is one long chain, so two run side by side
      SENNIT_NO_UNROLL
      for (; slice + kParts < plan_.cached_slices; slice += 2 * kParts)
        row.write({cached_y(slice), cached_y(slice + kParts)});
    }
    SENNIT_NO_UNROLL
    for (; slice < plan_.cached_slices; slice += kParts) row.write({cached_y(slice)});
    SENNIT_NO_UNROLL
    for (; !kFits && slice < plan_.slices; slice += kParts) {
      const uint32_t column = min(first_column(slice), p_.hidden - kVector);
      row.write({normalize(collapse_uncached(column, weights), factor, p_.norm_weight, column)});
    }
  }

  const Params& p_;
  const Plan& plan_;
  Words* slots_;
  uint32_t token_;
  Words* rows_;
};

}  // namespace sennit::mhc::sm90
