#include "core/simd_fp8_avx2.h"
#include "ops/gemm/cpu/tasks.h"

#ifdef __x86_64__

SENNIT_BEGIN_AVX2
#include "ops/gemm/cpu/kernel.h"
SENNIT_END_AVX2

namespace sennit::gemm::cpu {

uint32_t multiply_patch_avx2(const ProductParams& p, Corner corner, Scratch& scratch) {
  return Patch<simd::Avx2Fp8>::multiply(p, corner, scratch);
}

}  // namespace sennit::gemm::cpu

#endif  // __x86_64__
