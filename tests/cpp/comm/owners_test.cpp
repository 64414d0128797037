#include <gtest/gtest.h>

#include "ops/comm/params.h"

namespace sennit::comm {
namespace {

TEST(CommOwners, TheReciprocalDividesEverySpanOfAnInboxExactly) {
  for (uint32_t world = 1; world <= kMaxRanks; ++world) {
    const Owners owners = Owners::of(kInboxPackets, world);
    for (uint32_t packet = kSpanPackets - 1; packet < kInboxPackets; packet += kSpanPackets) {
      ASSERT_EQ(owners.round_of(packet), packet / (kSpanPackets * world)) << world << " ranks";
    }
  }
}

// A sharded boundary's segments are at most those of the widest record, for each token of seven peers.
TEST(CommDivisor, DividesEverySegmentExactly) {
  for (uint32_t value = 1; value <= 256; ++value) {
    const SmallDivisor divisor = SmallDivisor::of(value);
    for (uint32_t quotient = 1; quotient <= kMaxChunks * kMaxRanks; ++quotient) {
      ASSERT_EQ(divisor.into(quotient * value - 1), quotient - 1) << value;
      ASSERT_EQ(divisor.into(quotient * value), quotient) << value;
    }
  }
}

}  // namespace
}  // namespace sennit::comm
