#include "ops/mhc_backward/cpu/kernel.h"

namespace sennit::mhc::backward {

const Routines& plain_routines() { return Vectorised<simd::Plain>::routines(); }

}  // namespace sennit::mhc::backward
