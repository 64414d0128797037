// The general GEMM's small tile, for few rows or columns. In each round every warp reads and multiplies one
// step, and then a thread for each four values adds those products up in their order.
#pragma once

#include "ops/gemm/portable/general_step.cuh"

namespace sennit::gemm::portable {

class GeneralSmallTile : StepLoader {
 public:
  SENNIT_DEVICE explicit GeneralSmallTile(const ProductParams& p)
      : StepLoader(p),
        batch_(p, kSmallSide),
        top_(batch_.tile() % ceil_div(batch_.rows(), kSmallSide) * kSmallSide),
        left_(batch_.tile() / ceil_div(batch_.rows(), kSmallSide) * kSmallSide) {}

  SENNIT_DEVICE void add_steps() {
    __shared__ Product rounds[2][kWarps];  // so one barrier a round will do
    const int steps = ceil_div(p_.k, kScaleBlock);
    const int warp = gpu::warp();
    ScaleLoader of_row(batch_.group_scales_of_row(top_ + gpu::lane() % kSmallSide));
    ScaleLoader of_column(batch_.group_scales_of_column(left_ + gpu::lane() % kSmallSide));
    gpu::Fp8Bytes a{};
    gpu::Fp8Bytes b{};
    SENNIT_NO_UNROLL
    for (int first = -kWarps; first < steps; first += kWarps) {
      const Step step{a, b, of_row.scales(), of_column.scales()};
      if (const int ahead = first + kWarps + warp; ahead < steps) {
        a = load(batch_.a(), batch_.a_stride(), top_, batch_.rows(), ahead);
        b = load(batch_.b(), p_.b_stride, left_, p_.n, ahead);
        of_row.load(ahead, p_.k);
        of_column.load(ahead, p_.k);
      }
      if (first < 0) continue;
      Product* round = rounds[first / kWarps % 2];
      if (first + warp < steps) multiply(step, round[warp]);
      __syncthreads();
      if (threadIdx.x >= kOwners) continue;
      for (int i = 0; i < min(kWarps, steps - first); ++i) {
        const float4 part = reinterpret_cast<const float4*>(round[i].values)[threadIdx.x];
        sums_ = {sums_.x + part.x, sums_.y + part.y, sums_.z + part.z, sums_.w + part.w};
      }
    }
  }

  SENNIT_DEVICE void write() const {
    if (threadIdx.x >= kOwners) return;
    ResultWriter writer(p_);
    const int column = left_ + threadIdx.x % 4 * 4;
    batch_.store(writer, top_ + threadIdx.x / 4, column, batch_.terms_from(column), sums_);
    writer.publish_amax();
  }

 private:
  static constexpr int kWarps = kSmallThreads / gpu::kLanes;
  static constexpr int kOwners = kSmallSide * kSmallSide / 4;

  struct Step {
    gpu::Fp8Bytes a;
    gpu::Fp8Bytes b;
    StepScales of_row;
    StepScales of_column;
  };

  struct alignas(16) Product {
    float values[kSmallSide][kSmallSide];
  };

  SENNIT_DEVICE static StepBytes in_groups(const gpu::Fp8Bytes& bytes) {
    StepBytes step;
    SENNIT_UNROLL
    for (int i = 0; i < gpu::Fp8Bytes::kSlices; ++i)
      gpu::split_into_groups(bytes.slices[i], step.groups[2 * i], step.groups[2 * i + 1]);
    return step;
  }

  SENNIT_DEVICE void multiply(const Step& step, Product& to) const {
    const StepBytes a = in_groups(step.a);
    const StepBytes b = in_groups(step.b);
    Tile part;
    with_types(p_, [&]<Type kA, Type kB> {
      part = multiply_step(ScaledRows<kA>(a, step.of_row, 0), ScaledColumns<kB>(b, step.of_column, 0));
    });
    SENNIT_UNROLL
    for (int v = 0; v < Tile::kValues; ++v) to.values[Tile::row(v)][Tile::column(v)] = part.values[v];
  }

  Batch batch_;
  int top_;
  int left_;
  float4 sums_{};
};

}  // namespace sennit::gemm::portable
