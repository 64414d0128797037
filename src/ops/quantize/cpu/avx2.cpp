#include "core/simd_fp8_avx2.h"
#include "ops/quantize/cpu/tasks.h"

#ifdef __x86_64__

SENNIT_BEGIN_AVX2
#include "ops/quantize/cpu/kernel.h"
SENNIT_END_AVX2

namespace sennit::quantize::cpu {

const Kernels kAvx2Kernels = kKernels<simd::Avx2Fp8>;

}  // namespace sennit::quantize::cpu

#endif  // __x86_64__
