#include "core/simd_avx2.h"
#include "ops/mhc/cpu/block.h"

#ifdef __x86_64__

SENNIT_BEGIN_AVX2
#include "ops/mhc/cpu/kernel.h"
SENNIT_END_AVX2

namespace sennit::mhc::cpu {

void run_block_avx2(const Params& p, int first, int count, Scratch& scratch) {
  run_block<simd::Avx2>(p, first, count, scratch);
}

}  // namespace sennit::mhc::cpu

#endif  // __x86_64__
