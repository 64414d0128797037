// The wide kernel's consumers: two warpgroups, which each have 64 rows on wgmma's wide side and take the
// boxes in turn. One promotes while the other has the tensor cores.
#pragma once

#include "ops/grouped/sm90/steps.cuh"
#include "ops/grouped/sm90/wide/epilogue.cuh"

namespace sennit::grouped::sm90 {

inline constexpr int kConsumerRegisters = 224;
inline constexpr int kProducerRegisters = 56;

class Consumer : Steps {
 public:
  // What passes through an exchange stays in a register: see MatrixDescriptor.
  SENNIT_DEVICE Consumer(const Steps& steps, int warp)
      : Steps(steps),
        warpgroup_(warp / 4),
        first_row_(gpu::from_lane(warp * 16 + gpu::lane() / 4, gpu::lane())) {}

  // Calls write(epilogue) in the tile's last stage.
  template <class Write>
  SENNIT_DEVICE void run(const Product&, const Layer& layer, int rows, int steps, Write write) const {
    Sums sums{};
    if (warpgroup_ * kOwnRows < rows) {
      multiply(layer.promotion, steps, sums);
    } else {
      SENNIT_NO_UNROLL
      for (int step = 1; step < steps; ++step) go_on();
    }
    gpu::NamedBarrier<4 * kLanes>{2 + warpgroup_}.sync();  // its rows are spent
    Epilogue epilogue(shared.stages[ring.index], rows, sums);
    write(epilogue);
  }

 private:
  static constexpr int kOwnRows = kMostRows / 2;

  SENNIT_DEVICE void multiply(Promotion promotion, int steps, Sums& sums) const {
    for_each_fp8_step(promotion, steps, [&]<Promotion kPromotion>(uint32_t stage, int group, auto meanwhile) {
      const StageScales& scales = shared.scales[stage];
      SENNIT_UNROLL
      for (int box = 0; box < 2; ++box) {
        float part[kBox / 2];
        start_fp8<kPromotion>(part, in_stage(stage, shared.stages[0].rows[warpgroup_ * kOwnRows]),
                              in_stage(stage, shared.stages[0].boxes[box]), group);
        const float* own = scales.rows[kPromotion == Promotion::kFolded ? box : group] + first_row_;
        const float2 of_rows{own[0], own[8]};
        if (box == 1) meanwhile();
        gpu::wgmma_wait<0>();
        if constexpr (kPromotion == Promotion::kFolded) {
          gemm::sm90::promote(part, [&](int i) { return i % 4 < 2 ? of_rows.x : of_rows.y; }, sums[box]);
        } else {
          ColumnScales<kBox>(scales.weights[group] + box * kBox, thread() % 4)
              .promote(part, of_rows, sums[box]);
        }
      }
    });
  }

  int warpgroup_;
  uint32_t first_row_;
};

}  // namespace sennit::grouped::sm90
