// The arguments of a linear layer, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/fp8.h>

#include <optional>

#include "ops/gemm/params.h"
#include "ops/quantize/params.h"

namespace sennit::linear {

struct CheckedLayer {
  DLDevice device{};
  std::optional<quantize::QuantizeParams> cast{};  // of x into the workspace, where the product reads it
  gemm::ProductParams product{};                   // its `out` is null if there is nothing to write
};

// Checks x, weight and scale alone.
size_t workspace_needed(const sennit_fp8_linear_args& args);

CheckedLayer check_layer(const sennit_fp8_linear_args& args);

}  // namespace sennit::linear
