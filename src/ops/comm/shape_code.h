// Shapes as they travel in a call's signature.
#pragma once

#include <optional>
#include <vector>

#include "core/tensor.h"
#include "ops/comm/protocol.h"

namespace sennit::comm {

// Of a tensor that is not empty. One of very many dimensions does not fit, and a digest stands for it.
ShapeCode encode(Dims shape);

// None for a digest.
std::optional<std::vector<int64_t>> decode(const ShapeCode& code);

}  // namespace sennit::comm
