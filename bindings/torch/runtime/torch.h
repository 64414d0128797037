// libtorch's stable ABI, as of PyTorch 2.11.
#pragma once

#include "declaration/layout.h"

// Set after fmt is included, because PyTorch's copy of fmt refuses to compile under it.
#define TORCH_TARGET_VERSION 0x020b000000000000
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace sennit::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

}  // namespace sennit::binding
