// What one thread does at a time.
// It also holds every ordinary header that the kernels use; core/simd.h says why.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/simd.h"
#include "ops/quantize/params.h"

namespace sennit::quantize::cpu {

// One instruction set's kernels.
struct Kernels {
  // For Block::kTensor: each takes `count` elements of x from `first`.
  float (*largest)(const QuantizeParams& p, int64_t first, int64_t count);
  void (*cast)(const QuantizeParams& p, int64_t first, int64_t count, float factor);
  // For the other blocks: those whose scales are in one row.
  void (*cast_band)(const QuantizeParams& p, int64_t band);
};

extern const Kernels kPlainKernels;
extern const Kernels kAvx2Kernels;

}  // namespace sennit::quantize::cpu
