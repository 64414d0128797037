// The shapes of a linear layer's tensors, and what those of its scales mean.
#pragma once

#include "ops/gemm/shapes.h"

namespace sennit::linear {

using gemm::ScaleBlock;

// The block in which x is cast, for a weight with this one.
inline ScaleBlock cast_block(ScaleBlock of_weight) { return {0, of_weight.depth_log2}; }

// They are within the limits, so a wrong input never becomes a vast allocation.
struct Shapes {
  Sizes leading;  // all but the last of x, so with G
  bool is_batched;
  Size batches, n, k;

  Shapes(Sizes x, Sizes weight) : is_batched(weight.rank() == 3) {
    if (weight.rank() != 2 && !is_batched) refuse_shape("weight", "[N, K] or [G, N, K]", weight);
    batches = is_batched ? weight[0] : 1;
    n = weight[weight.rank() - 2];
    k = weight.back();
    if (x.rank() < weight.rank() - 1 || x.back() != k || (is_batched && x[x.rank() - 2] != batches)) {
      const std::string batch = is_batched ? format_as(batches) + ", " : "";
      refuse_shape("x", fmt::format("[..., {}{}] to match weight {}", batch, k, TensorShape(weight).text()),
                   x);
    }
    leading = x.first(x.rank() - 1);
    check_limits("x", x);
    check_limits("weight", weight);
  }

  [[nodiscard]] TensorShape result() const { return {leading, {n}}; }
  [[nodiscard]] TensorShape bias() const { return of_each_batch({n}); }

  // These two need sizes that are known.
  [[nodiscard]] ScaleBlock weight_block(Dims scale) const {
    static constexpr std::array kBlocks{gemm::kPerTensor, gemm::kPerLine, gemm::k128x128, gemm::k32x32,
                                        gemm::k1x32};
    if (gemm::is_one_value(scale)) return gemm::kPerTensor;
    if (!is_batched || batches == scale[0]) {
      const Dims own = scale.subspan(is_batched ? 1 : 0);
      if (own.empty()) return gemm::kPerTensor;
      if (own.size() == 2) {
        if (const auto block = gemm::first_fit(kBlocks, {own[0], own[1]}, n.value(), k.value()))
          return *block;
      }
    }
    const auto text = [this](gemm::ScaleCounts counts) {
      return of_each_batch({counts.lines, counts.depth}).text();
    };
    fail(SENNIT_INVALID_VALUE, "scale: for a weight of {}, expected {}{}, got shape {}",
         of_each_batch({n, k}).text(), is_batched ? fmt::format("[{}], ", batches) : "",
         gemm::scale_shapes_text(kBlocks, n.value(), k.value(), text), TensorShape(scale).text());
  }

  [[nodiscard]] ScaleBlock x_block(Dims scale) const {
    static constexpr std::array kBlocks{gemm::kPerTensor, gemm::kPerLine, gemm::k1x128, gemm::k1x32};
    if (gemm::is_one_value(scale)) return gemm::kPerTensor;
    const int64_t rows = leading.product().value();
    bool has_rows = scale.size() == leading.rank() + 1;
    for (size_t d = 0; has_rows && d < leading.rank(); ++d) has_rows = leading[d] == scale[d];
    if (has_rows) {
      if (const auto block = gemm::first_fit(kBlocks, {rows, scale.back()}, rows, k.value())) return *block;
    }
    const auto text = [this](gemm::ScaleCounts counts) {
      return TensorShape(leading, {counts.depth}).text();
    };
    fail(SENNIT_INVALID_VALUE, "x_scale: for an x of {}, expected {}, got shape {}",
         TensorShape(leading, {k}).text(), gemm::scale_shapes_text(kBlocks, rows, k.value(), text),
         TensorShape(scale).text());
  }

 private:
  [[nodiscard]] TensorShape of_each_batch(std::initializer_list<Size> sizes) const {
    return {leading.after(leading.rank() - (is_batched ? 1 : 0)), sizes};
  }

  static void check_limits(const char* name, Sizes sizes) {
    for (const Size size : {sizes.first(sizes.rank() - 1).product(), sizes.back()}) {
      if (!size.is_known_outside(0, SENNIT_FP8_MAX_SIZE)) continue;
      fail(SENNIT_INVALID_VALUE, "{}: expected at most {} rows and as many columns, got shape {}", name,
           SENNIT_FP8_MAX_SIZE, TensorShape(sizes).text());
    }
  }
};

}  // namespace sennit::linear
