// What the consumers' loops over K share. A tile's first stage is full already, and they do not release its
// last.
#pragma once

#include "ops/gemm/sm90/promotion.cuh"
#include "ops/grouped/sm90/shared.cuh"

namespace sennit::grouped::sm90 {

// The scales of a thread's columns in a wgmma's result.
template <int kColumns>
class ColumnScales {
 public:
  using Values = float[kColumns / 2];

  // It loads eight bytes at a time, which a warp gets in one pass. Sixteen would take four.
  SENNIT_DEVICE ColumnScales(const float* all, uint32_t quarter) {
    SENNIT_UNROLL
    for (int i = 0; i < kColumns / 8; ++i) {
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(pairs_[i].x), "=f"(pairs_[i].y)
                   : "r"(gpu::shared_address(all + quarter * 2 + i * 8))
                   : "memory");
    }
  }

  // Adds a product, with the other side's scale folded into these or given for the thread's two lines.
  SENNIT_DEVICE void promote(Values& part, float* sums) const {
    gemm::sm90::promote(part, [&](int i) { return of(i); }, *reinterpret_cast<Values*>(sums));
  }
  SENNIT_DEVICE void promote(Values& part, float2 lines, float* sums) const {
    gemm::sm90::promote(
        part, [&](int i) { return of(i) * (i % 4 < 2 ? lines.x : lines.y); },
        *reinterpret_cast<Values*>(sums));
  }

 private:
  SENNIT_DEVICE float of(int value) const {
    return value % 2 == 0 ? pairs_[value / 4].x : pairs_[value / 4].y;
  }

  float2 pairs_[kColumns / 8];
};

// A consumer warp's way through the ring.
struct Steps {
  Shared& shared;
  gpu::RingCursor<kStages>& ring;

  // `first` lies in the first stage.
  SENNIT_DEVICE static gpu::MatrixDescriptor in_stage(uint32_t stage, const void* first) {
    return gpu::MatrixDescriptor::of(first).in_stage<sizeof(Stage)>(stage);
  }

  SENNIT_DEVICE void release(uint32_t stage) const {
    if (gpu::elect_one()) pipeline(shared).release(stage);
  }

  SENNIT_DEVICE void go_on() const {
    release(ring.index);
    ring.advance();
    pipeline(shared).wait(ring);
  }

  // Calls add<promotion>(stage, group, meanwhile) for each step, or for each group of it. That runs
  // meanwhile() under its last product.
  template <class Add>
  SENNIT_DEVICE void for_each_fp8_step(Promotion promotion, int steps, Add add) const {
    if (promotion == Promotion::kFolded) return for_each_fp8_step<Promotion::kFolded>(steps, add);
    if (promotion == Promotion::kByWeight) return for_each_fp8_step<Promotion::kByWeight>(steps, add);
    for_each_fp8_step<Promotion::kByGroup>(steps, add);
  }

 private:
  template <Promotion kPromotion, class Add>
  SENNIT_DEVICE void for_each_fp8_step(int steps, Add add) const {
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
        for (int group = 0; group < kGroups; ++group)
          add.template operator()<kPromotion>(stage, group, [] {});
        look_ahead();
      } else {
        add.template operator()<kPromotion>(stage, 0, look_ahead);
      }
      if (left > 1) release(stage);
      if (!is_full) pipeline(shared).wait(ring);
    }
  }
};

template <Promotion kPromotion, int kValues>
SENNIT_DEVICE void start_fp8(float (&part)[kValues], gpu::MatrixDescriptor lines,
                             gpu::MatrixDescriptor columns, int group) {
  gemm::sm90::start_group<Type::kE4m3, Type::kE4m3, kPromotion == Promotion::kByGroup ? kGroups : 1>(
      part, lines, columns, group);
}

}  // namespace sennit::grouped::sm90
