// The arguments of a grouped product, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/fp8.h>

#include "core/tensor.h"
#include "ops/grouped/params.h"

namespace sennit::grouped {

// Which of a tensor's dimensions are which. Any past its rank stands for none.
struct Axes {
  int line;
  int depth;
  int group = kMaxRank;
};

// Of an operand whose type and block have been checked.
Operand locate(const Argument& values, Axes axes, Type type, const Argument& scale, Axes scale_axes,
               gemm::ScaleBlock block, Footprint& footprint);

struct CheckedProduct {
  DLDevice device;
  GroupedParams params;  // its `out` is null if there is nothing to write
};

CheckedProduct check_product(const sennit_fp8_grouped_mm_args& args);

}  // namespace sennit::grouped
