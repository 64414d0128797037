// How the Hopper product is laid over a card, or over a part of one.
#include <gtest/gtest.h>
#include <sennit/fp8.h>

#include "ops/gemm/sm90/plan.h"

namespace sennit::gemm::sm90 {
namespace {

void check_grid(const Tiling& tiling, const Problem& problem, int sms, int largest_cluster) {
  const Grid grid = lay_out(tiling, problem, sms, largest_cluster);
  const int64_t tiles = grid.token_tiles * grid.weight_tiles;
  ASSERT_GE(grid.token_tiles * tiling.tokens * (tiling.share == Share::kWeights ? 2 : 1), problem.m);
  ASSERT_GE(grid.weight_tiles * tiling.weights * (tiling.share == Share::kTokens ? 2 : 1), problem.n);
  ASSERT_TRUE(grid.cluster >= 1 && grid.cluster <= largest_cluster);
  ASSERT_TRUE(grid.clusters >= 1 && grid.clusters <= tiles);
  ASSERT_LE(grid.clusters * grid.cluster, sms * tiling.blocks_per_sm());
  ASSERT_LE(grid.splits, ceil_div<int64_t>(problem.k, kDepth));
  // The kernel adds up a split tile's sums once, so such a cluster must get no second tile.
  ASSERT_TRUE(grid.splits == 1 || grid.clusters == tiles);
}

TEST(Fp8Plan, EveryGridCoversTheProductAndFitsItsSms) {
  constexpr int64_t kMost = SENNIT_FP8_MAX_SIZE;
  for (const RatedTiling& rated : kTilings) {
    for (const int sms : {2, 8, 16, 78, 116, 132}) {
      for (const int64_t m : {1L, 17L, 129L, 4096L, kMost}) {
        for (const int64_t n : {1L, 200L, 2112L, kMost}) {
          for (const int64_t k : {16L, 3072L, kMost}) {
            SCOPED_TRACE(testing::Message() << sms << " SMs, " << m << " x " << n << " x " << k);
            ASSERT_NO_FATAL_FAILURE(check_grid(rated.tiling, {m, n, k}, sms, sms < 132 ? 2 : kMaxSplits));
          }
        }
      }
    }
  }
}

TEST(Fp8Plan, OneTokenSplitsKAndManyFillLargeTiles) {
  const auto chosen = [](const Problem& problem) {
    return kTilings.at(cheapest_tiling(problem, 132)).tiling;
  };
  const Problem decode{1, 2112, 7168};
  EXPECT_TRUE(chosen(decode).swapped());
  EXPECT_GT(lay_out(chosen(decode), decode, 132).splits, 1);
  const Tiling prefill = chosen({4096, 7168, 7168});
  EXPECT_GE(prefill.tokens * prefill.weights, 128 * 128);
}

TEST(Fp8Plan, OnlyNarrowTilesOverALongKGiveUpTheEarlyStart) {
  const auto waits = [](const Problem& problem) {
    const Tiling& tiling = kTilings.at(cheapest_tiling(problem, 132)).tiling;
    return wants_idle_card(tiling, lay_out(tiling, problem, 132), problem);
  };
  EXPECT_TRUE(waits({512, 2112, 7168}));
  EXPECT_FALSE(waits({512, 2112, 1024}));
  EXPECT_FALSE(waits({16, 2112, 7168}));
  EXPECT_FALSE(waits({4096, 2112, 7168}));
}

TEST(Fp8Plan, ABatchInvariantProductIsNeverSplit) {
  for (const RatedTiling& rated : kTilings) {
    for (const int64_t m : {1, 17, 129, 4096})
      EXPECT_EQ(lay_out(rated.tiling, {m, 200, 16384, true}, 132).splits, 1);
  }
}

}  // namespace
}  // namespace sennit::gemm::sm90
