// A checked grouped product, as every back end receives it. The experts' layers are two such products.
#pragma once

#include "ops/gemm/scales.h"

namespace sennit::grouped {

// One matrix for each group, or a lone one. A line is a row of a or a column of b, whose K is adjacent.
struct Operand {
  const uint8_t* data;
  int64_t line_stride;  // in bytes
  int64_t group_stride;
  const void* scales;
  int64_t scale_depth_stride;  // in elements
  int64_t scale_line_stride;
  int64_t scale_group_stride;
  gemm::ScaleFormat format;
  Type type;  // e4m3, or for b pairs of e2m1

  [[nodiscard]] SENNIT_INLINE bool is_mxfp4() const { return type == Type::kE2m1Pair; }

  [[nodiscard]] SENNIT_INLINE const uint8_t* line(int index, int group = 0) const {
    return data + group * group_stride + index * line_stride;
  }

  [[nodiscard]] SENNIT_INLINE gemm::LineScales scales_of(int index, int group = 0) const {
    const int64_t first = group * scale_group_stride + (index >> format.block.lines_log2) * scale_line_stride;
    return {scales, first, scale_depth_stride, format};
  }
};

struct GroupedParams {
  Operand a;
  Operand b;
  const int32_t* ends;  // of each group's rows, as the caller gave them
  void* out;            // [m, n], contiguous
  int32_t groups;
  int32_t m;
  int32_t n;
  int32_t k;
  Type out_type;
};

}  // namespace sennit::grouped
