// What the blocks of one launch agree on through the State: which launch it is, and who does what.
//
// This is all that makes a replay a fresh run, and it costs each warp that needs it one atomic. No block
// waits for the others to finish, and nothing is fenced.
#pragma once

#include "gpu/peer.cuh"
#include "gpu/tma.cuh"
#include "ops/mhc/sm90/params.h"

namespace sennit::mhc::sm90 {

// For a whole warp. The plan says how many have one: those that may send sums, and those that await some.
class Epoch {
 public:
  // After the previous kernel has finished. One `leader` in the launch makes its arrivals up to a whole
  // epoch, which no arrival can then see the end of. It does not wait for the answer: `learn` does.
  SENNIT_DEVICE Epoch(const Arguments& a, bool leader, bool arrives = true) : a_(a) {
    const uint32_t others = a.plan.arrivals - 1;
    // The compiler would pool an add to an address that the warp shares, and stall on it at once.
    uint64_t& arrivals = (&a.state->arrivals)[cuda::ptx::get_sreg_laneid()];
    if (arrives && gpu::lane() == 0)
      arrivals_ = gpu::fetch_add(arrivals, leader ? State::kEpochLength - others : 1);
  }

  // The tag differs between States too, since a launch that timed out can leave packets behind. A State's
  // address is even, so the tag has the epoch's parity. The shuffle comes first, or the compiler would move
  // the division up to the atomic, and stall there.
  SENNIT_DEVICE void learn() {
    constexpr uint64_t kScatter = 0x9E3779B97F4A7C15;
    tag_ = bits_as<uint64_t>(a_.state) * kScatter + gpu::from_lane(arrivals_, 0) / State::kEpochLength;
  }

  // For a warp that has not arrived.
  SENNIT_DEVICE void adopt(uint64_t tag) { tag_ = tag; }

  [[nodiscard]] SENNIT_DEVICE uint64_t tag() const { return tag_; }

  // True for one block only.
  [[nodiscard]] SENNIT_DEVICE bool claim(uint32_t unit) const {
    const uint32_t bit = 1U << (unit % 32);
    const uint32_t before = gpu::lane() == 0 ? atomicOr(&counters().claims[unit / 32], bit) : 0;
    return (gpu::from_lane(before, 0) & bit) == 0;
  }

  // A work unit whose own block has not turned up, or a.work_units() if there is none.
  [[nodiscard]] SENNIT_DEVICE uint32_t find_unclaimed() const {
    constexpr int kLooks = 2;  // that block may be just behind this one
    const int left = static_cast<int>(a_.work_units()) - gpu::lane() * 32;
    uint32_t free = left >= 32 ? UINT32_MAX : (1U << max(left, 0)) - 1;
    uint32_t words = 0;
    SENNIT_NO_UNROLL
    for (int look = 0; look < kLooks; ++look) {
      if (free != 0) free &= ~gpu::poll(counters().claims[gpu::lane()]);
      words = __ballot_sync(gpu::kAllLanes, free != 0);
      if (words == 0) return a_.work_units();
    }
    const int word = pick_bit(words);
    return word * 32 + pick_bit(gpu::from_lane(free, word));
  }

  // In lane 0. It does not wait for the answer.
  [[nodiscard]] SENNIT_DEVICE uint32_t draw_token() const {
    return gpu::lane() == 0 ? gpu::draw_ticket(counters().token_ticket) : 0;
  }

  // By the leader.
  SENNIT_DEVICE void prepare_next() const {
    State::Counters& next = a_.state->counters[(tag_ + 1) % 2];
    if (gpu::lane() < kMaxWorkUnits / 32) next.claims[gpu::lane()] = 0;
    if (gpu::lane() == 0) next.token_ticket = 0;
  }

 private:
  [[nodiscard]] SENNIT_DEVICE State::Counters& counters() const { return a_.state->counters[tag_ % 2]; }

  // Blocks that look at the same time mostly pick different ones.
  SENNIT_DEVICE static int pick_bit(uint32_t bits) {
    SENNIT_NO_UNROLL
    for (uint32_t skip = blockIdx.x % __popc(bits); skip != 0; --skip) bits &= bits - 1;
    return gpu::lowest_bit(bits);
  }

  const Arguments& a_;
  uint64_t arrivals_ = 0;
  uint64_t tag_ = 0;
};

}  // namespace sennit::mhc::sm90
