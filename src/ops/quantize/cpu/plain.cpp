#include "ops/quantize/cpu/kernel.h"

namespace sennit::quantize::cpu {

const Kernels kPlainKernels = kKernels<simd::Plain>;

}  // namespace sennit::quantize::cpu
