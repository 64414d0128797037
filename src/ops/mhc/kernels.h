// The mHC kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/mhc/params.h"

namespace sennit::mhc {

// KernelSpec::variant is one of these, or for a portable kernel the tokens that a block takes.
inline constexpr int kSm90Post = -1;
inline constexpr int kSm90Boundary = -10;  // less the most stages that it uses

pack::OpSpec describe(Op op);

inline pack::Shape shape_of(Type type, int64_t streams, int64_t hidden, int64_t tokens) {
  return {static_cast<int64_t>(type), streams, hidden, tokens};
}

// Whether the Hopper kernels take this shape.
bool is_tuned_shape(const pack::Shape& shape);

}  // namespace sennit::mhc
