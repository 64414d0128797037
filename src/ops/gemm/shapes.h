// The shapes of a GEMM's operands and result.
#pragma once

#include <sennit/fp8.h>

#include "core/shape.h"

namespace sennit::gemm {

inline void check_operand(std::string_view name, std::string_view form, Sizes matrix) {
  if (matrix.rank() != 2) refuse_shape(name, form, matrix);
  if (matrix[0].is_known_outside(0, SENNIT_FP8_MAX_SIZE) ||
      matrix[1].is_known_outside(0, SENNIT_FP8_MAX_SIZE)) {
    fail(SENNIT_INVALID_VALUE, "{}: expected sizes of at most {}, got shape {}", name, SENNIT_FP8_MAX_SIZE,
         TensorShape(matrix).text());
  }
}

// It checks the operands too, so wrong ones never become a vast allocation.
inline TensorShape result_shape(Sizes a, std::string_view b_name, Sizes b) {
  check_operand("a", "[M, K]", a);
  check_operand(b_name, "[K, N]", b);
  if (b[0] != a[1])
    refuse_shape(b_name, fmt::format("[{}, N] to match a {}", format_as(a[1]), TensorShape(a).text()), b);
  return {{}, {a[0], b[1]}};
}

}  // namespace sennit::gemm
