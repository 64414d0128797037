// A tile's sums over K, by a loop that is as wide as its rows need. No sum depends on that width.
#pragma once

#include "ops/grouped/sm90/fp8_loop.cuh"
#include "ops/grouped/sm90/mxfp4_loop.cuh"

namespace sennit::grouped::sm90 {

SENNIT_DEVICE void clear(Sums& sums, int first_row, int end_row) {
  SENNIT_UNROLL
  for (int i = first_row / 2 * kWaves; i < end_row / 2 * kWaves; ++i) sums[i % kWaves][i / kWaves] = 0;
}

template <int kLeast = kUnit, int kMost = kMostRows>
SENNIT_DEVICE void multiply(const Layer& layer, int rows, int count, const Steps& steps) {
  if constexpr (kLeast == kMost) {
    clear(steps.sums, 0, kMost);
    if (is_mxfp4(layer)) {
      if constexpr (kWaves == 1) Mxfp4Loop<kMost>(steps, layer.promotion == Promotion::kByGroup).run(count);
    } else {
      Fp8Loop<kMost>(steps).run(layer.promotion, count);
    }
    clear(steps.sums, kMost, kMostRows);  // or they would take registers from the loops
  } else if (constexpr int kMiddle = (kLeast + kMost - kUnit) / 2 / kUnit * kUnit; rows <= kMiddle) {
    multiply<kLeast, kMiddle>(layer, rows, count, steps);
  } else {
    multiply<kMiddle + kUnit, kMost>(layer, rows, count, steps);
  }
}

}  // namespace sennit::grouped::sm90
