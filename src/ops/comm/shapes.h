// The shapes of the collectives' results.
#pragma once

#include <sennit/comm.h>

#include "core/shape.h"

namespace sennit::comm {

// `dim` counted from the front.
inline size_t split_dimension(Sizes x, int32_t dim) {
  if (x.rank() < 1) refuse_shape("x", "[..., size, ...]", x);
  const auto rank = static_cast<int32_t>(x.rank());
  if (dim < -rank || dim >= rank) {
    fail(SENNIT_INVALID_VALUE, "dim: expected {} to {}, got {}", -rank, rank - 1, dim);
  }
  return dim < 0 ? dim + rank : dim;
}

inline TensorShape gathered_shape(Sizes x, size_t dim, int64_t world) {
  return {x.first(dim), {x[dim] * world}, x.after(dim + 1)};
}

inline TensorShape scattered_shape(Sizes x, size_t dim, int64_t world) {
  if (x[dim] % world != 0) {
    fail(SENNIT_INVALID_VALUE, "x: expected dimension {} to be a multiple of the {} ranks, got shape {}", dim,
         world, TensorShape(x).text());
  }
  return {x.first(dim), {x[dim] / world}, x.after(dim + 1)};
}

}  // namespace sennit::comm
