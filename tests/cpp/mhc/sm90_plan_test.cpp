// The Hopper boundary trusts its plan with the bounds of its shared memory.
#include "ops/mhc/sm90/plan.h"

#include <gtest/gtest.h>

namespace sennit::mhc::sm90 {
namespace {

constexpr Room kH100{132, kMaxSharedBytes, 3};

Params call_of(int tokens, int hidden, int norm_bytes) {
  static constexpr float kWeight = 1;
  Params p{};
  p.tokens = tokens;
  p.hidden = hidden;
  p.norm_weight = norm_bytes == 0 ? nullptr : &kWeight;
  p.norm_type = norm_bytes == 4 ? Type::kFloat32 : Type::kBFloat16;
  return p;
}

void expect_to_fit(int tokens, int hidden, int norm_bytes, const Room& room) {
  SCOPED_TRACE(testing::Message() << "T " << tokens << ", H " << hidden << ", " << room.blocks << " SMs");
  const Plan made = plan(call_of(tokens, hidden, norm_bytes), room);
  const int cache = made.cached_slices * kSliceWidth * (made.slots * (kStreams + 1) * 2 + norm_bytes);
  ASSERT_EQ(made.shared_bytes, sizeof(Shared) + made.stages * sizeof(Stage) + cache);
  ASSERT_LE(made.shared_bytes, room.shared_bytes);
  ASSERT_TRUE(made.stages >= 1 && made.stages <= room.stages);
  ASSERT_TRUE(made.cached_slices >= 1 && made.cached_slices <= made.slices);
  ASSERT_TRUE(made.stages_fn == 0 || cache >= kWeightBytes);
  ASSERT_GT(made.lead, 0);
}

TEST(MhcSm90Plan, EveryShapeFitsItsRoom) {
  for (const Room& room : {kH100, Room{1, kMaxSharedBytes, 4}, Room{16, 200 << 10, 2}}) {
    for (int hidden = kHiddenStep; hidden <= kMaxHidden; hidden += kHiddenStep) {
      for (const int tokens : {1, 133, 4096}) {
        for (const int norm_bytes : {0, 2, 4}) expect_to_fit(tokens, hidden, norm_bytes, room);
      }
    }
  }
}

TEST(MhcSm90Plan, ALargeBatchOfAUsualWidthKeepsTwoWholeTokens) {
  for (const int hidden : {4096, 5120, 7168}) {
    for (const int norm_bytes : {2, 4}) {
      const Plan made = plan(call_of(4096, hidden, norm_bytes), kH100);
      EXPECT_EQ(made.slots, 2);
      EXPECT_EQ(made.cached_slices, made.slices);
    }
  }
}

TEST(MhcSm90Plan, WorkUnitsThatRunInTurnAreNotHeldBack) {
  EXPECT_EQ(plan(call_of(4096, 7168, 2), {16, kMaxSharedBytes, 3}).lead, 4096);
  EXPECT_LT(plan(call_of(4096, 7168, 2), kH100).lead, 200);
}

}  // namespace
}  // namespace sennit::mhc::sm90
