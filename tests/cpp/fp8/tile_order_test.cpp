#include "ops/gemm/sm90/tile_order.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <tuple>

namespace sennit::gemm::sm90 {
namespace {

TEST(Divisor, IsExactNextToEachMultiple) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c, cert-msc51-cpp): tests must repeat
  const auto of_any_length = [&] { return static_cast<uint32_t>(random() >> random() % 32); };
  for (int i = 0; i < 100'000; ++i) {
    const uint32_t by = std::max(of_any_length(), 1U);
    const uint32_t multiple = of_any_length() / by * by;
    for (const uint32_t number : {multiple - 1, multiple, multiple + 1, UINT32_MAX})
      ASSERT_EQ(Divisor::of(by).into(number), number / by) << number << " / " << by;
  }
}

void expect_bands(uint32_t token_tiles, uint32_t weight_tiles, uint32_t batches) {
  const TileOrder order = TileOrder::of(token_tiles, weight_tiles, batches);
  uint32_t index = 0;
  for (uint32_t first = 0; first < token_tiles; first += TileOrder::kBand) {
    for (uint32_t column = 0; column < weight_tiles * batches; ++column) {
      for (uint32_t token = first; token < std::min(first + TileOrder::kBand, token_tiles); ++token) {
        const Tile tile = order.at(index++);
        ASSERT_EQ(std::tuple(tile.token, tile.weight, tile.batch),
                  std::tuple(token, column % weight_tiles, column / weight_tiles));
      }
    }
  }
  EXPECT_EQ(order.count, index);
}

TEST(TileOrder, GoesDownEachBandAndThenAcrossIt) {
  for (const uint32_t token_tiles : {1, 2, 7, 8, 9, 16, 21}) {
    for (const uint32_t weight_tiles : {1, 3, 64}) {
      for (const uint32_t batches : {1, 2, 5}) expect_bands(token_tiles, weight_tiles, batches);
    }
  }
}

TEST(TileOrder, ReachesTheLastOfTheMostTiles) {
  for (const uint32_t token_tiles : {3U, 65'535U}) {
    const uint32_t weight_tiles = UINT32_MAX / token_tiles;
    const Tile last = TileOrder::of(token_tiles, weight_tiles, 1).at(UINT32_MAX - 1);
    EXPECT_EQ(std::tuple(last.token, last.weight, last.batch),
              std::tuple(token_tiles - 1, weight_tiles - 1, 0));
  }
}

}  // namespace
}  // namespace sennit::gemm::sm90
