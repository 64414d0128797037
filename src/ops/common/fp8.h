// The checks that ops with FP8 tensors share. FP8 is of two kinds: a GPU has one, and the CPU both.
#pragma once

#include "core/tensor.h"

namespace sennit::fp8 {

// On a GPU a cast's x and q and a GEMM's out are aligned to this. So are a, b and their strides where k is a
// multiple of it.
inline constexpr int kGpuAlignment = 16;

// Whether the device's own kind is `fnuz`. Only an AMD GPU is asked, and so must exist.
bool uses_fnuz(DLDevice device);

inline Type own_e4m3(DLDevice device) { return uses_fnuz(device) ? Type::kE4m3Fnuz : Type::kE4m3; }

// As Argument::expect_type, and throws SENNIT_INVALID_TYPE on FP8 of a kind that the tensor's GPU lacks.
Type expect_own_kind(const Argument& tensor, std::initializer_list<Type> allowed);

Type expect_fp8(const Argument& tensor);
Type expect_e4m3(const Argument& tensor);

// Of an argument named x, which may come cast or not.
void expect_scale_if_fp8(Type x, const DLTensor* scale);

void expect_one_value(const Argument& tensor);

}  // namespace sennit::fp8
