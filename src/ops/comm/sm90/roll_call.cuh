// Which blocks of the Hopper sharded boundary may wait for the peers' y.
//
// A block starts with a token of its own, for which the peers wait. If it had no SM, and the blocks that have
// one waited for a peer in the same plight, nobody would move. So a block waits only once all of its launch
// have started. If that does not happen soon it leaves, and the last block to start receives everything.
#pragma once

#include "gpu/peer.cuh"
#include "ops/comm/params.h"

namespace sennit::comm {

// One thread of each block calls each function. The word counts the blocks that have started, until the last
// of them clears it.
class RollCall {
 public:
  SENNIT_DEVICE explicit RollCall(const Channel& c) : word_(c.windows[c.rank]->roll) {}

  // After the previous kernel has finished. True if the block must take over from some that have left.
  [[nodiscard]] SENNIT_DEVICE bool answer() const {
    const uint64_t before = gpu::fetch_add(word_, 1);
    if (started(before) != gridDim.x - 1) return false;
    gpu::store_system(word_, uint64_t{0});
    return before >= kDeserted;
  }

  // After `answer`. If it is false, a block that has yet to start will learn of that.
  [[nodiscard]] SENNIT_DEVICE bool all_have_started() const {
    uint64_t seen = gpu::peek(word_);
    SENNIT_NO_UNROLL
    for (int looks = 0; started(seen) != 0 && started(seen) < gridDim.x; ++looks) {
      if (looks >= kPatience && seen >= kDeserted) return false;
      if (looks >= kPatience) gpu::swap_if(word_, seen, seen | kDeserted);
      seen = gpu::peek(word_);
    }
    return true;
  }

 private:
  static constexpr uint64_t kDeserted = uint64_t{1} << 32U;
  static constexpr int kPatience = 64;  // trips to L2

  SENNIT_DEVICE static uint32_t started(uint64_t word) { return static_cast<uint32_t>(word); }

  uint64_t& word_;
};

}  // namespace sennit::comm
