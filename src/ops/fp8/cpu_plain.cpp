#include "ops/gemm/cpu/kernel.h"

namespace sennit::fp8::cpu {

const Kernels kPlainKernels = kKernels<simd::Plain>;

}  // namespace sennit::fp8::cpu
