// The narrow kernels' consumers: four warpgroups, which each have 64 weights on wgmma's wide side.
//
// The host does not know whether a group has one row or thousands. So each tile takes the narrowest wgmma
// that covers its rows, on which no sum depends.
#pragma once

#include "ops/grouped/sm90/narrow/epilogue.cuh"
#include "ops/grouped/sm90/narrow/mxfp4_loop.cuh"
#include "ops/grouped/sm90/narrow/parts.cuh"

namespace sennit::grouped::sm90 {

inline constexpr int kConsumerRegisters = 104;
inline constexpr int kProducerRegisters = 64;

class Consumer : Steps {
 public:
  SENNIT_DEVICE Consumer(const Steps& steps, int warp) : Steps(steps), seat_(warp) {}

  // Calls write(epilogue) in the tile's last stage, unless another part of the tile will.
  template <class Write>
  SENNIT_DEVICE void run(const Product& p, const Layer& layer, int rows, int steps, Write write) const {
    Sums sums;
    multiply(layer, rows, steps, sums);
    const Tile& tile = shared.tiles[ring.index];
    if (p.split_rows != 0 && tile.parts != 1 && !add_parts(p, tile, shared, sums)) return;
    Epilogue epilogue(shared.stages[ring.index], seat_, gpu::uniform(tile.rows), sums);
    write(epilogue);
    epilogue.finish();
  }

 private:
  SENNIT_DEVICE static void clear(Sums& sums, int first_row, int end_row) {
    SENNIT_UNROLL
    for (int i = first_row / 2; i < end_row / 2; ++i) sums[i] = 0;
  }

  template <int kLeast = kUnit, int kMost = kMostRows>
  SENNIT_DEVICE void multiply(const Layer& layer, int rows, int steps, Sums& sums) const {
    if constexpr (kLeast == kMost) {
      clear(sums, 0, kMost);
      if (is_mxfp4(layer)) {
        Mxfp4Loop<kMost>(*this, seat_, sums, layer.promotion == Promotion::kByGroup).run(steps);
      } else {
        multiply_fp8<kMost>(layer.promotion, steps, sums);
      }
      clear(sums, kMost, kMostRows);  // or they would take registers from the loops
    } else if (constexpr int kMiddle = (kLeast + kMost - kUnit) / 2; rows <= kMiddle) {
      multiply<kLeast, kMiddle>(layer, rows, steps, sums);
    } else {
      multiply<kMiddle + kUnit, kMost>(layer, rows, steps, sums);
    }
  }

  template <int kRows>
  SENNIT_DEVICE void multiply_fp8(Promotion promotion, int steps, Sums& sums) const {
    for_each_fp8_step(promotion, steps, [&]<Promotion kPromotion>(uint32_t stage, int group, auto meanwhile) {
      constexpr bool kFolded = kPromotion == Promotion::kFolded;
      const StageScales& scales = shared.scales[stage];
      float part[kRows / 2];
      start_fp8<kPromotion>(
          part, in_stage(stage, shared.stages[0].boxes[seat_.box] + seat_.warpgroup * 64 * kDepth),
          in_stage(stage, shared.stages[0].rows), group);
      const ColumnScales<kRows> of_rows(scales.rows[kFolded ? seat_.box : group], seat_.quarter);
      const float* of_box = scales.weights[group] + seat_.box * kBox;
      const float2 weights = kFolded ? float2{} : float2{of_box[seat_.weight(0)], of_box[seat_.weight(1)]};
      meanwhile();
      gpu::wgmma_wait<0>();
      kFolded ? of_rows.promote(part, sums) : of_rows.promote(part, weights, sums);
    });
  }

  Seat seat_;
};

}  // namespace sennit::grouped::sm90
