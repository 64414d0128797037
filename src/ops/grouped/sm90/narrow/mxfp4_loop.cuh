// The sums over K of a tile with MXFP4 weights, which wgmma takes from registers. Widening them is most of
// the work, and it takes four warpgroups to keep the integer units busy.
#pragma once

#include "ops/grouped/sm90/mxfp4.cuh"
#include "ops/grouped/sm90/narrow/seat.cuh"

namespace sennit::grouped::sm90 {

template <int kRows>
class Mxfp4Loop : Steps {
 public:
  // `has_fine_rows` if they have a scale for each group.
  SENNIT_DEVICE Mxfp4Loop(const Steps& steps, Seat seat, Sums& sums, bool has_fine_rows)
      : Steps(steps), seat_(seat), sums_(sums), has_fine_rows_(has_fine_rows) {}

  SENNIT_DEVICE void run(int steps) const {
    static_assert(kRows <= kPlaces / 2);
    SENNIT_NO_UNROLL
    for (int left = steps;; left -= 2) {
      const auto promotions = shared.promotions[ring.index][seat_.box];
      const Narrow first = load(0);
      if (left > 1 && promotions[0] == Promotion::kFolded && promotions[1] == Promotion::kFolded) {
        add_folded_steps(first);
      } else {
        SENNIT_NO_UNROLL
        for (int step = gpu::afresh(0); step < min(left, 2); ++step) add_any(step);
      }
      if (left <= 2) return;
      go_on();
    }
  }

 private:
  using Part = float[kRows / 2];

  // A lane has one group of each of its two weights. Word j of them goes into the step's wgmma j.
  struct Narrow {
    gpu::Words codes[2];
    uint32_t offsets[2];
  };
  struct Wide {
    gpu::Words pieces[kGroups];
  };

  SENNIT_DEVICE const Exponents& exponents(int step) const {
    return shared.scales[ring.index].exponents[step][seat_.box];
  }

  SENNIT_DEVICE ColumnScales<kRows> row_scales(int step, int index) const {
    return {shared.scales[ring.index].rows[index] + step * kPlaces / 2, seat_.quarter};
  }

  SENNIT_DEVICE Narrow load(int step) const {
    const uint32_t chunk = (step * kGroups + seat_.quarter) ^ seat_.first_weight % 8;  // TMA's swizzle
    Narrow narrow;
    SENNIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int weight = seat_.weight(half);
      narrow.offsets[half] = exponents(step).offsets[seat_.quarter][weight];
      narrow.codes[half] =
          gpu::load(shared.stages[ring.index].boxes[seat_.box] + weight * kDepth + chunk * 16);
    }
    return narrow;
  }

  SENNIT_DEVICE static Wide widened(const Narrow& narrow, uint2 low, uint2 high) {
    Wide wide;
    SENNIT_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const uint2 first = widen(narrow.codes[0][i], low);
      const uint2 second = widen(narrow.codes[1][i], high);
      wide.pieces[i] = {first.x, second.x, first.y, second.y};
      gpu::pin(wide.pieces[i]);
    }
    return wide;
  }

  SENNIT_DEVICE static Wide widened(const Narrow& narrow) {
    return widened(narrow, magnitudes_at(narrow.offsets[0]), magnitudes_at(narrow.offsets[1]));
  }

  SENNIT_DEVICE void multiply(Part& part, Wide weights, int step) const {
    gpu::pin(part);
    gpu::wgmma_begin();
    SENNIT_UNROLL
    for (int i = 0; i < kGroups; ++i)
      gpu::wgmma(part, weights.pieces[i],
                 in_stage(ring.index, shared.stages[0].rows).plus(step * kPlaces / 2 * kDepth + i * kGroup),
                 i > 0);
    gpu::wgmma_commit();
    gpu::wgmma_wait<0>();
  }

  // A load from shared memory queues behind such a wgmma, so it comes first. The widest tile has no registers
  // for the next step's.
  SENNIT_DEVICE void add_folded_steps(Narrow narrow) const {
    constexpr bool kIsRoomy = kRows < kNarrowRows;
    SENNIT_UNROLL_BY((kIsRoomy ? 2 : 1))
    for (int step = 0; step < 2; ++step) {
      const Wide weights = widened(kIsRoomy ? narrow : load(step));
      if (step == 0 && kIsRoomy) narrow = load(1);
      const ColumnScales<kRows> of_rows = row_scales(step, seat_.box);
      Part part;
      multiply(part, weights, step);
      of_rows.promote(part, sums_);
    }
  }

  // Each wgmma has a part of every group, so a group alone takes a whole product in which the others are
  // zero.
  SENNIT_DEVICE void add_any(int step) const {
    const Promotion promotion = shared.promotions[ring.index][seat_.box][step];
    const bool is_by_group = promotion == Promotion::kByGroup;
    SENNIT_NO_UNROLL
    for (int group = gpu::afresh(0); group < (is_by_group ? kGroups : 1); ++group) {
      const Narrow narrow = load(step);
      const auto magnitudes = [&](int half) {
        return is_by_group && seat_.quarter != group
                   ? uint2{}
                   : magnitudes_at(is_by_group ? kHeadroom : narrow.offsets[half]);
      };
      Part part;
      multiply(part, widened(narrow, magnitudes(0), magnitudes(1)), step);
      const auto scale = [&](int half) {
        if (promotion == Promotion::kFolded) return 1.0F;
        const int weight = seat_.weight(half);
        const uint32_t below = is_by_group ? exponents(step).offsets[group][weight] : kHeadroom;
        return gemm::decode_scale(exponents(step).largest[weight] - below, Type::kE8m0);
      };
      const ColumnScales<kRows> of_rows = row_scales(step, has_fine_rows_ ? group : seat_.box);
      of_rows.promote(part, {scale(0), scale(1)}, sums_);
    }
  }

  Seat seat_;
  Sums& sums_;
  bool has_fine_rows_;
};

}  // namespace sennit::grouped::sm90
