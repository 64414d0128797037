#include "core/simd_avx2.h"
#include "ops/comm/cpu/sum.h"

#ifdef __x86_64__

SENNIT_BEGIN_AVX2
#include "ops/comm/cpu/kernel.h"
SENNIT_END_AVX2

namespace sennit::comm {

void sum_avx2(Type type, std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes) {
  sum<simd::Avx2>(type, terms, out, bytes);
}

}  // namespace sennit::comm

#endif  // __x86_64__
