#include "ops/comm/cpu/sum.h"

#include "core/simd.h"

// Last, since it includes nothing itself.
#include "ops/comm/cpu/kernel.h"

namespace sennit::comm {

void sum_plain(Type type, std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes) {
  sum<simd::Plain>(type, terms, out, bytes);
}

}  // namespace sennit::comm
