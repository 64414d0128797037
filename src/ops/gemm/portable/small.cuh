// The portable GEMM's small tile, for few rows or columns. In each round every warp reads and multiplies
// one step, and then a thread for each four values adds those products up in their order.
#pragma once

#include "ops/gemm/portable/step.cuh"

namespace sennit::gemm::portable {

class SmallTile : StepLoader {
 public:
  SENNIT_DEVICE explicit SmallTile(const ProductParams& p)
      : StepLoader(p),
        top_(blockIdx.x % ceil_div(p.m, kSmallSide) * kSmallSide),
        left_(blockIdx.x / ceil_div(p.m, kSmallSide) * kSmallSide) {}

  SENNIT_DEVICE void add_steps() {
    __shared__ Round rounds[2];  // so one barrier a round will do
    const int steps = ceil_div(p_.k, kScaleBlock);
    const int warp = gpu::warp();
    BlockScales scales(p_, min(top_ + gpu::lane() % kSmallSide, p_.m - 1), left_, warp, kWarps);
    Step next{};
    SENNIT_NO_UNROLL
    for (int first = -kWarps; first < steps; first += kWarps) {
      const Step step = next;
      const float factor = scales.factor();
      if (const int ahead = first + kWarps + warp; ahead < steps) {
        next = {load(p_.a, p_.a_stride, top_, p_.m, ahead), load(p_.b, p_.b_stride, left_, p_.n, ahead)};
        scales.load_next();
      }
      if (first < 0) continue;
      Round& round = rounds[first / kWarps % 2];
      if (first + warp < steps) multiply(step, factor, round[warp]);
      __syncthreads();
      if (threadIdx.x < kOwners) add(round, steps - first);
    }
  }

  SENNIT_DEVICE void write() const {
    if (threadIdx.x >= kOwners) return;
    const float scale = row_scale(p_, min(top_ + own_row(), p_.m - 1));
    ResultWriter writer(p_);
    const int column = left_ + own_column();
    writer.store(top_ + own_row(), column, ColumnTerms(p_, column).apply(sums_, scale));
    writer.publish_amax();
  }

 private:
  static constexpr int kWarps = kSmallThreads / gpu::kLanes;
  static constexpr int kOwners = kSmallSide * kSmallSide / 4;
  static_assert(kOwners % gpu::kLanes == 0);

  struct Step {
    gpu::Fp8Bytes a;
    gpu::Fp8Bytes b;
  };

  struct alignas(16) Product {
    float values[kSmallSide][kSmallSide];
    float factors[kSmallSide];
  };
  using Round = Product[kWarps];

  SENNIT_DEVICE static int own_row() { return threadIdx.x / 4; }
  SENNIT_DEVICE static int own_column() { return threadIdx.x % 4 * 4; }

  SENNIT_DEVICE void multiply(const Step& step, float factor, Product& to) const {
    Tile part;
    with_types(p_, [&]<Type kA, Type kB> {
      part = gpu::multiply(gpu::Fp8Lines<kA>(step.a), gpu::Fp8Lines<kB>(step.b));
    });
    SENNIT_UNROLL
    for (int v = 0; v < Tile::kValues; ++v) to.values[Tile::row(v)][Tile::column(v)] = part.values[v];
    if (gpu::lane() < kSmallSide) to.factors[gpu::lane()] = factor;
  }

  SENNIT_DEVICE void add(const Round& round, int steps_left) {
    SENNIT_UNROLL
    for (int i = 0; i < kWarps; ++i) {
      if (i >= steps_left) return;
      const auto part = reinterpret_cast<const float4&>(round[i].values[own_row()][own_column()]);
      const float factor = round[i].factors[own_row()];
      sums_ = {fmaf(part.x, factor, sums_.x), fmaf(part.y, factor, sums_.y), fmaf(part.z, factor, sums_.z),
               fmaf(part.w, factor, sums_.w)};
    }
  }

  int top_;
  int left_;
  float4 sums_{};
};

}  // namespace sennit::gemm::portable
