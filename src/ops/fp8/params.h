// Checked FP8 calls, as every back end receives them. Kernels take them by value.
#pragma once

#include "core/fp8_scale.h"
#include "core/host_device.h"

namespace sennit::fp8 {

inline constexpr int kScaleBlock = 128;

// A matrix with any strides, in elements. A stride of zero repeats a value.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] SENNIT_INLINE T* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// The values that share one scale.
enum class Block : int32_t { kTensor, kRow, k1x32, k1x128, k128x128 };

struct QuantizeParams {
  const void* x;           // [rows, columns], contiguous
  uint8_t* q;              // likewise
  Strided<uint8_t> scale;  // one for each block, with strides in bytes; a last block may be short
  float* partial_amax;     // workspace, for Block::kTensor on a GPU
  int64_t rows;
  int64_t columns;
  Type type;        // of x: bf16, fp16 or fp32
  Type q_type;      // FP8, and on a GPU of its own kind
  Type scale_type;  // fp32, or e8m0 if power_of_two
  Block block;
  int32_t power_of_two;
};

// Returns what a block with this largest magnitude is multiplied by, and stores its scale if `store`.
SENNIT_INLINE float emit_scale(const QuantizeParams& p, int64_t row, int64_t column, float amax, bool store) {
  float scale = fp8_scale(amax, p.q_type);
  const uint32_t byte = ue8m0_ceil(scale);
  if (p.power_of_two != 0) scale = ue8m0_value(byte);
  if (store && p.scale_type == Type::kE8m0) *p.scale.at(row, column) = static_cast<uint8_t>(byte);
  if (store && p.scale_type == Type::kFloat32) *reinterpret_cast<float*>(p.scale.at(row, column)) = scale;
  return 1.0F / scale;
}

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

}  // namespace sennit::fp8
