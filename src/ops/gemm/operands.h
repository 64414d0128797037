// The checks that a GEMM and a linear layer make alike of their operands.
#pragma once

#include "core/option.h"
#include "core/tensor.h"
#include "ops/gemm/params.h"
#include "ops/gemm/shapes.h"

namespace sennit::gemm {

inline constexpr std::initializer_list<Type> kScaleTypes{Type::kFloat32, Type::kE8m0};
inline constexpr Option kBatchInvariance{.name = "batch_invariant", .fallback = 0, .least = 0, .most = 1};

// Zero along a dimension that the tensor lacks, or in which it has one entry.
int64_t stride_along(const Argument& tensor, int dimension);

// An operand is lines of K adjacent bytes. Returns the first, and sets the stride between them.
const uint8_t* locate_operand(const Argument& operand, int line_dimension, int k_dimension,
                              Footprint& footprint, int64_t& stride);

// Sets the format's type too.
Strided<const float> locate_scale(const Argument& scale, int row_dimension, int column_dimension,
                                  Footprint& footprint, ScaleFormat& format);

// Sets the formats' blocks, and the simplest recipe that has room for them.
void set_blocks(ScaleBlocks blocks, ProductParams& p);

}  // namespace sennit::gemm
