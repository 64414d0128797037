#include "ops/gemm/cpu/kernel.h"

namespace sennit::gemm::cpu {

uint32_t multiply_patch_plain(const ProductParams& p, int row, int column, Scratch& scratch) {
  return Patch<simd::Plain>::multiply(p, row, column, scratch);
}

}  // namespace sennit::gemm::cpu
