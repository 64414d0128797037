// The tuned boundary trusts its plan with the bounds of its shared memory.
#include "ops/mhc/sm90/plan.h"

#include <gtest/gtest.h>

namespace sennit::mhc::sm90 {
namespace {

constexpr Room kH100{132, kMaxSharedBytes, 3};
constexpr Room kB200{148, kMaxSharedBytes, 3};
constexpr Room kRtxPro6000{188, kLeastSharedBytes, 3};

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
  ASSERT_TRUE(made.one_pass == 0 || made.cached_columns == hidden);
  ASSERT_GT(made.lead, 0);
}

TEST(MhcSm90Plan, EveryShapeFitsItsRoom) {
  for (const Room& room : {kH100, kB200, kRtxPro6000, Room{1, kMaxSharedBytes, 4}, Room{16, 200 << 10, 2}}) {
    for (int hidden = kHiddenStep; hidden <= kMaxHidden; hidden += kHiddenStep) {
      for (const int tokens : {1, 133, 4096}) {
        for (const int norm_bytes : {0, 2, 4}) expect_to_fit(tokens, hidden, norm_bytes, room);
      }
    }
  }
}

void expect_solo_warps_to_fit(int tokens, int hidden, int norm_bytes, const Room& room) {
  SCOPED_TRACE(testing::Message() << "T " << tokens << ", H " << hidden << ", " << room.blocks << " SMs");
  const Plan made = solo_plan(call_of(tokens, hidden, norm_bytes), room);
  const int cache = made.slices * kSliceWidth * (made.slots * (kStreams + 1) * 2 + norm_bytes);
  ASSERT_EQ(made.desks, sizeof(Shared) + made.stages * sizeof(Stage) + cache);
  ASSERT_EQ(made.shared_bytes, made.desks + made.slots * sizeof(Desk));
  ASSERT_LE(made.shared_bytes, room.shared_bytes);
  ASSERT_TRUE(made.slots >= 1 && made.slots <= kSoloWarps && made.stages >= 1);
  ASSERT_EQ(made.cached_columns, hidden);
}

TEST(MhcSm90Plan, SoloWarpsKeepWholeTokens) {
  for (const Room& room : {kH100, kB200, kRtxPro6000, Room{1, kMaxSharedBytes, 3}}) {
    for (int hidden = kHiddenStep; hidden <= kMaxSoloHidden; hidden += kHiddenStep) {
      for (const int tokens : {1, 133, 4096}) {
        for (const int norm_bytes : {0, 2, 4}) expect_solo_warps_to_fit(tokens, hidden, norm_bytes, room);
      }
    }
  }
}

TEST(MhcSm90Plan, TheDecodeKernelTakesNoRowThatOutgrowsItsRoom) {
  for (const int shared_bytes : {kLeastSharedBytes, kMaxSharedBytes}) {
    const int hidden = most_decode_hidden(shared_bytes);
    EXPECT_GE(hidden, 4096);
    EXPECT_LE(decode_plan(call_of(1, hidden, 4)).shared_bytes, shared_bytes);
  }
}

TEST(MhcSm90Plan, PacketsHaveRoomInARowOfFp8OrInTheWorkspace) {
  constexpr int kTokens = 1000;
  for (int hidden = kHiddenStep; hidden <= kMaxHidden; hidden += kHiddenStep) {
    const size_t room = packets_fit_in_row(hidden) ? hidden : workspace_size(kTokens, hidden) / kTokens;
    ASSERT_GE(room, ceil_div(hidden, kSliceWidth) * kPackets * kPacketBytes) << hidden;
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
