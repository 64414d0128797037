// Which of FP8's two kinds a device has. A GPU has one, and the CPU both.
#pragma once

#include "core/tensor.h"

namespace sennit::fp8 {

// Whether the device's own kind is `fnuz`. Only an AMD GPU is asked, and so must exist.
bool uses_fnuz(DLDevice device);

// As Argument::expect_type, and throws SENNIT_INVALID_TYPE on FP8 of a kind that the tensor's GPU lacks.
Type expect_own_kind(const Argument& tensor, std::initializer_list<Type> allowed);

}  // namespace sennit::fp8
