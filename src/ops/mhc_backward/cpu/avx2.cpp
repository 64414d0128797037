#include "core/simd_avx2.h"
#include "ops/mhc_backward/cpu/routines.h"

#ifdef __x86_64__

SENNIT_BEGIN_AVX2
#include "ops/mhc_backward/cpu/kernel.h"
SENNIT_END_AVX2

namespace sennit::mhc::backward {

const Routines& avx2_routines() { return Vectorised<simd::Avx2>::routines(); }

}  // namespace sennit::mhc::backward

#endif  // __x86_64__
