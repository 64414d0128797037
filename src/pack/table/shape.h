// Ops, kernels and shapes by name. Letter case is free, and a failure is a SENNIT_INVALID_VALUE.
#pragma once

#include <string_view>

#include "pack/catalog.h"

namespace sennit::pack {

size_t find_op(const Catalog& catalog, std::string_view name);
size_t find_kernel(const OpSpec& op, std::string_view name);

int64_t parse_value(const Dimension& dimension, std::string_view text);
std::string format_value(const Dimension& dimension, int64_t value);

// "dtype=bf16 streams=4 hidden=7168 tokens=64", with every dimension once.
Shape parse_shape(const OpSpec& op, std::string_view text);
std::string format_shape(const OpSpec& op, const Shape& shape);

inline bool accepts(const KernelSpec& kernel, const Shape& shape) {
  return kernel.accepts == nullptr || kernel.accepts(shape);
}

}  // namespace sennit::pack
