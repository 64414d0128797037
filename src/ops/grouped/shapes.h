// The shape of a grouped product's result.
#pragma once

#include "ops/gemm/shapes.h"

namespace sennit::grouped {

// It checks the operands too, so wrong ones never become a vast allocation.
inline TensorShape result_shape(Sizes a, Sizes b) {
  gemm::check_operand("a", "[M, K]", a);
  if (b.rank() != 3 || b[1] != a[1])
    refuse_shape("b", fmt::format("[G, {}, N] to match a {}", format_as(a[1]), TensorShape(a).text()), b);
  if (b[0].is_known_outside(0, SENNIT_FP8_MAX_SIZE) || b[2].is_known_outside(0, SENNIT_FP8_MAX_SIZE))
    refuse_shape("b", fmt::format("[G, K, N] with sizes of at most {}", SENNIT_FP8_MAX_SIZE), b);
  return {{}, {a[0], b[2]}};
}

}  // namespace sennit::grouped
