// Takes the place of the boundary's Epoch, to measure what that costs. It never touches the State: every
// launch has the same tag, and no work unit is claimed. So it hangs unless all blocks are resident, and draws
// no tokens, which limits it to one for each block.
#pragma once

#include "gpu/lanes.cuh"
#include "ops/mhc/sm90/params.h"

namespace sennit::mhc::sm90 {

class Epoch {
 public:
  SENNIT_DEVICE Epoch(const Arguments& a, bool /*leader*/, bool /*arrives*/ = true) : a_(a) {}

  SENNIT_DEVICE void learn() {}
  SENNIT_DEVICE void adopt(uint64_t /*tag*/) {}
  [[nodiscard]] SENNIT_DEVICE uint64_t tag() const { return 0x9E3779B97F4A7C15; }
  [[nodiscard]] SENNIT_DEVICE bool claim(uint32_t /*unit*/) const { return true; }
  [[nodiscard]] SENNIT_DEVICE uint32_t find_unclaimed() const { return a_.work_units(); }
  [[nodiscard]] SENNIT_DEVICE uint32_t draw_token() const { return a_.call.tokens; }
  SENNIT_DEVICE void prepare_next() const {}

 private:
  const Arguments& a_;
};

}  // namespace sennit::mhc::sm90
