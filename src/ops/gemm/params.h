// A checked GEMM, as the back ends receive it. Kernels take it by value.
#pragma once

#include "core/strided.h"
#include "ops/gemm/scales.h"

namespace sennit::gemm {

enum class Recipe : int32_t {
  kTensor,  // scale_a and scale_b are single values: every stride is zero
  kRow,     // scale_a.at(m, 0) and scale_b.at(0, n); either may be a single value
  kBlock,   // scale_a.at(m, k / 128) and scale_b.at(k / 128, n / 128); both are given
};

// A sum of FP8 products lies between 2^-34 and 2^62, so only a scale above 2^64 or under 2^-64 can take it
// out of fp32's range. The excess of such a scale is put off, to meet scale_b first.
struct RowScale {
  float now;
  float later;

  SENNIT_INLINE explicit RowScale(float scale) {
    const int exponent = static_cast<int>(bits_as<uint32_t>(scale) >> 23U & 0xFFU) - 127;
    const int excess = exponent > 64 ? exponent - 64 : exponent < -64 ? exponent + 64 : 0;
    now = scale * ue8m0_value(127 - excess);
    later = ue8m0_value(127 + excess);
  }

  [[nodiscard]] SENNIT_INLINE float apply(float sum, float scale_b, float bias) const {
    return __builtin_fmaf(sum * now, scale_b * later, bias);
  }
};

// value = RowScale(scale_a).apply(sum, scale_b, bias), where the block recipe's scales are already in the
// sum. amax is the largest |value|, or NaN if one is. out = cast(value * scale_result), saturating for FP8.
struct ProductParams {
  const uint8_t* a;  // element (m, k) is at m * a_stride + k
  const uint8_t* b;  // element (k, n) is at n * b_stride + k
  int64_t a_stride;
  int64_t b_stride;
  Strided<const float> scale_a;  // null data: 1
  Strided<const float> scale_b;
  const void* bias;           // optional: [n], contiguous
  const float* scale_result;  // optional
  void* out;                  // [m, n], contiguous
  float* amax;                // optional
  int32_t m;
  int32_t n;
  int32_t k;
  Type a_type;     // FP8, and on a GPU of its own kind
  Type b_type;     // likewise
  Type bias_type;  // bf16, fp16 or fp32
  Type out_type;   // any of those
  Recipe recipe;
  int32_t batch_invariant;  // a row's bits must not depend on m
};

// Any GEMM. The CPU and the general kernels take it whole, and the others its base, if it `is_plain`.
//
// The base's scales have the type and the blocks that the formats give, with strides in their own elements.
// The rows of a and out belong to the batches in turn, and m counts them all. Each batch has its own b,
// scale_b and n values of bias.
struct GeneralParams : ProductParams {
  ScaleFormat format_a;
  ScaleFormat format_b;
  int64_t b_batch_stride = 0;
  int64_t scale_b_batch_stride = 0;
  int32_t batches = 1;

  [[nodiscard]] SENNIT_INLINE int32_t batch_rows() const { return m / batches; }

  [[nodiscard]] SENNIT_INLINE LineScales scales_of_row(int row) const {
    return {scale_a.data, row * scale_a.row_stride, scale_a.column_stride, format_a};
  }

  [[nodiscard]] SENNIT_INLINE LineScales scales_of_column(int batch, int column) const {
    const int64_t first =
        batch * scale_b_batch_stride + (column >> format_b.block.lines_log2) * scale_b.column_stride;
    return {scale_b.data, first, scale_b.row_stride, format_b};
  }
};

// Whether these blocks are those of a Recipe, in which a stride of zero can repeat a scale.
constexpr bool fit_a_recipe(ScaleBlock a, ScaleBlock b) {
  if (b == kPerLine) return a.depth_log2 == ScaleBlock::kWhole;
  return a != k1x32 && (b == kPerTensor || b == k128x128);
}

constexpr bool is_plain(const GeneralParams& p) {
  return p.batches == 1 && p.format_a.type == Type::kFloat32 && p.format_b.type == Type::kFloat32 &&
         fit_a_recipe(p.format_a.block, p.format_b.block);
}

}  // namespace sennit::gemm
