// How the Hopper product is laid over a card, or over a part of one.
#include <gtest/gtest.h>
#include <sennit/fp8.h>

#include "ops/gemm/sm90/large/launch.h"
#include "ops/gemm/sm90/swapped/launch.h"

namespace sennit::gemm::sm90 {
namespace {

void for_each_tiling(const auto& use) {
  for (const auto& rated : swapped::kTilings) use(rated);
  for (const auto& rated : large::kTilings) use(rated);
}

Grid lay_out(const auto& rated, const Problem& problem, int sms, int largest_cluster = kMaxSplits) {
  return plan(rated.cover(), rated.rating, problem, sms, largest_cluster).grid;
}

void check_grid(const auto& tiling, const Problem& problem, int sms, int largest_cluster) {
  const Grid grid = lay_out(tiling, problem, sms, largest_cluster);
  const int64_t tiles = grid.token_tiles * grid.weight_tiles * problem.batches;
  ASSERT_GE(grid.token_tiles * tiling.cover().tokens, problem.m);
  ASSERT_GE(grid.weight_tiles * tiling.cover().weights, problem.n);
  ASSERT_TRUE(grid.cluster >= 1 && grid.cluster <= largest_cluster);
  ASSERT_TRUE(grid.clusters >= 1 && grid.clusters <= tiles);
  ASSERT_LE(grid.clusters * grid.cluster, sms * tiling.cover().blocks_per_sm);
  ASSERT_LE(grid.splits, ceil_div<int64_t>(problem.k, kDepth));
  // The kernel adds up a split tile's sums once, so such a cluster must get no second tile.
  ASSERT_TRUE(grid.splits == 1 || grid.clusters == tiles);
}

constexpr int64_t kLargest = SENNIT_FP8_MAX_SIZE;

TEST(Fp8Plan, EveryGridCoversTheProductAndFitsItsSms) {
  for_each_tiling([](const auto& tiling) {
    for (const int sms : {2, 8, 16, 78, 116, 132}) {
      for (const int64_t m : {1L, 17L, 129L, 4096L, kLargest}) {
        for (const int64_t n : {1L, 200L, 2112L, 5120L, kLargest}) {
          for (const int64_t k : {16L, 3072L, kLargest}) {
            SCOPED_TRACE(testing::Message() << sms << " SMs, " << m << " x " << n << " x " << k);
            const Problem problem{m, n, k, false, n == 200 ? 3 : 1};
            ASSERT_NO_FATAL_FAILURE(check_grid(tiling, problem, sms, sms < 132 ? 2 : kMaxSplits));
          }
        }
      }
    }
  });
}

TEST(Fp8Plan, FewWeightsSplitKUnlessTheirBatchesFillTheCard) {
  const swapped::RatedTiling& tiling = swapped::kTilings.front();
  EXPECT_GT(lay_out(tiling, {1, 1024, 4096}, 132).splits, 1);
  EXPECT_EQ(lay_out(tiling, {1, 1024, 4096, false, 8}, 132).splits, 1);
}

TEST(Fp8Plan, ABatchInvariantProductIsNeverSplit) {
  for_each_tiling([](const auto& tiling) {
    for (const int64_t m : {1, 17, 129, 4096})
      EXPECT_EQ(lay_out(tiling, {m, 200, 16384, true}, 132).splits, 1);
  });
}

}  // namespace
}  // namespace sennit::gemm::sm90
