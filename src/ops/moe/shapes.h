// The shape of the experts' result.
#pragma once

#include "ops/route/shapes.h"

namespace sennit::moe {

inline TensorShape result_shape(Sizes x) { return {route::tokens_of("x", "[..., H]", x), {x.back()}}; }

}  // namespace sennit::moe
