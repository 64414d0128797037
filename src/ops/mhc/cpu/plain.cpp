#include "ops/mhc/cpu/kernel.h"

namespace sennit::mhc::cpu {

void run_block_plain(const Params& p, int first, int count, Scratch& scratch) {
  run_block<simd::Plain>(p, first, count, scratch);
}

}  // namespace sennit::mhc::cpu
