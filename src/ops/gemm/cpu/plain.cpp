#include "ops/gemm/cpu/kernel.h"

namespace sennit::gemm::cpu {

uint32_t multiply_patch_plain(const ProductParams& p, Corner corner, Scratch& scratch) {
  return Patch<simd::Plain>::multiply(p, corner, scratch);
}

}  // namespace sennit::gemm::cpu
