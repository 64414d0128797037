// The sums over K of a tile with FP8 weights, which wgmma reads from the stage.
#pragma once

#include "ops/grouped/sm90/steps.cuh"

namespace sennit::grouped::sm90 {

template <int kRows>
class Fp8Loop : Steps {
 public:
  SENNIT_DEVICE explicit Fp8Loop(const Steps& steps) : Steps(steps) {}

  SENNIT_DEVICE void run(Promotion promotion, int steps) const {
    if (promotion == Promotion::kFolded) return run<Promotion::kFolded>(steps);
    if (promotion == Promotion::kByWeight) return run<Promotion::kByWeight>(steps);
    run<Promotion::kByGroup>(steps);
  }

 private:
  // With registers for one product only, a warpgroup promotes while the other has the tensor cores.
  static constexpr bool kOverlaps = kWaves > 1 && kRows <= 80;

  template <Promotion kPromotion>
  SENNIT_DEVICE void run(int steps) const {
    SENNIT_NO_UNROLL
    for (int left = steps; left > 0; --left) {
      const uint32_t stage = ring.index;
      bool is_full = false;
      const auto look_ahead = [&] {
        if (left > 1) ring.advance();
        is_full = pipeline(shared).is_full(ring);
      };
      if constexpr (kPromotion == Promotion::kByGroup) {
        SENNIT_NO_UNROLL
        for (int group = 0; group < kGroups; ++group) add<kPromotion>(stage, group, [] {});
        look_ahead();
      } else {
        add<kPromotion>(stage, 0, look_ahead);
      }
      if (left > 1) release(stage);
      if (!is_full) pipeline(shared).wait(ring);
    }
  }

  // A whole step, or one group of it. `meanwhile` runs under the last product.
  template <Promotion kPromotion, class Meanwhile>
  SENNIT_DEVICE void add(uint32_t stage, int group, Meanwhile meanwhile) const {
    constexpr bool kFolded = kPromotion == Promotion::kFolded;
    const StageScales& scales = shared.scales[stage];
    const auto box =
        gpu::MatrixDescriptor::of(shared.stages[0].boxes[seat.box] + seat.first_wave * kWaveWeights * kDepth)
            .template in_stage<sizeof(Stage)>(stage);
    float parts[kOverlaps ? kWaves : 1][kRows / 2];
    const auto start = [&](int wave) {
      gemm::sm90::start_group<Type::kE4m3, Type::kE4m3, kPromotion == Promotion::kByGroup ? kGroups : 1>(
          parts[kOverlaps ? wave : 0], box.plus(wave * kWaveWeights * kDepth), rows(stage), group);
    };
    start(0);
    if constexpr (kOverlaps) start(1);
    RowScales<kRows> of_rows(scales.rows[kFolded ? seat.box : group], seat);
    of_rows.load();
    SENNIT_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      if (wave > 0 && !kOverlaps) start(wave);
      const float* of_box = scales.weights[group] + seat.box * kBox;
      const float2 weights =
          kFolded ? float2{} : float2{of_box[seat.weight(wave, 0)], of_box[seat.weight(wave, 1)]};
      if (wave == kWaves - 1) meanwhile();
      kOverlaps&& wave == 0 ? gpu::wgmma_wait<1>() : gpu::wgmma_wait<0>();
      auto& part = parts[kOverlaps ? wave : 0];
      kFolded ? of_rows.promote(part, sums[wave]) : of_rows.promote(part, weights, sums[wave]);
    }
  }
};

}  // namespace sennit::grouped::sm90
