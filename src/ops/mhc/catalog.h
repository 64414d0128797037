// The mHC kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/mhc/params.h"

namespace sennit::mhc {

// KernelSpec::variant is one of these.
inline constexpr int kPortable = 0;
inline constexpr int kSm90Post = -1;
inline constexpr int kSm90Boundary = -10;  // less the most stages that it uses

pack::OpSpec describe(Op op);

inline pack::Shape shape_of(Type type, int64_t streams, int64_t hidden, int64_t tokens) {
  return {static_cast<int64_t>(type), streams, hidden, tokens};
}

// Whether the Hopper kernels take this shape.
bool is_tuned_shape(const pack::Shape& shape);

// Whether the quicker form of the portable kernel does.
bool is_usual_shape(const pack::Shape& shape);

// That form, or the one for any shape.
pack::KernelSpec portable_kernel(Type type, bool usual);

}  // namespace sennit::mhc
