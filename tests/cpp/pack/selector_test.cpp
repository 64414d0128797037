#include "pack/table/selector.h"

#include <cmath>
#include <random>

#include "support.h"

namespace sennit::pack {
namespace {

using PackSelector = InFolder;

std::string chosen(const Tables& tables, std::string_view target, int sm_count, const Shape& shape,
                   size_t op = toy::kGemm) {
  const std::optional<Choice> choice =
      Selector(toy::catalog(), op, target_named(target), tables).choose(shape, sm_count);
  if (!choice) return "none";
  return toy::catalog()[op].kernels[choice->kernel].name + (choice->row == nullptr ? " by rule" : "");
}

TEST_F(PackSelector, ExactTargetThenFamilyThenRule) {
  const Tables tables =
      layers({"sm_103a,148,toy.gemm,row,8,8,,plain\nsm_100,148,toy.gemm,row,8,8,,small\n"
              "sm_100a,148,toy.gemm,row,8,8,,even\nsm_100a,148,toy.gemm,row,9,8,,even\n"});
  EXPECT_EQ(chosen(tables, "sm_100a", 148, {0, 8, 8}), "even");
  EXPECT_EQ(chosen(tables, "sm_100f", 148, {0, 8, 8}), "small");
  EXPECT_EQ(chosen(tables, "sm_100f", 148, {0, 9, 8}), "even");
  EXPECT_EQ(chosen(tables, "sm_100f", 148, {1, 8, 8}), "plain by rule");
  EXPECT_EQ(chosen(tables, "sm_120", 148, {0, 8, 8}), "plain by rule");
}

TEST_F(PackSelector, AUsersFamilyRowBeatsAShippedExactOne) {
  const Tables tables =
      layers({"sm_90,132,toy.gemm,row,8,8,,small\n", "sm_90a,132,toy.gemm,row,8,8,,wide\n"});
  EXPECT_EQ(chosen(tables, "sm_90a", 132, {0, 8, 8}), "small");
}

TEST_F(PackSelector, RowsForAnotherCuCountMatchNothingAndSaySo) {
  const Tables tables = layers({"gfx942,80,toy.gemm,row,8,8,,small\n"});
  EXPECT_EQ(chosen(tables, "gfx942", 80, {0, 8, 8}), "small");
  EXPECT_EQ(chosen(tables, "gfx942", 304, {0, 8, 8}), "plain by rule");
  const Selector selector(toy::catalog(), toy::kGemm, target_named("gfx942"), tables);
  EXPECT_EQ(selector.why_not_served(tables.rows[0], {0, 8, 8}, 304), "tuned for 80 SMs, not 304");
}

TEST_F(PackSelector, ARowNeverChangesTheReductionOrder) {
  const Tables tables = layers({"sm_80,108,toy.norm,,,,64,serial\nsm_80,108,toy.norm,,,,128,tree2\n"});
  EXPECT_EQ(chosen(tables, "sm_80", 108, {64}, toy::kNorm), "tree by rule");
  EXPECT_EQ(chosen(tables, "sm_80", 108, {128}, toy::kNorm), "tree2");
  EXPECT_EQ(chosen(tables, "sm_80", 108, {127}, toy::kNorm), "tree by rule");  // not a batch size
}

TEST_F(PackSelector, TakesTheNearestBatchSizeInReachThatCanRun) {
  std::mt19937 random(3);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int trial = 0; trial < 20; ++trial) {
    std::string text;
    for (int64_t m = 2; m < 600; m += 2 * (1 + static_cast<int64_t>(random() % (2 * m)))) {
      text += fmt::format("sm_80,108,toy.gemm,row,8,{},,{}\n", m, random() % 2 == 0 ? "even" : "small");
    }
    const Tables tables = layers({text});
    const Selector selector(toy::catalog(), toy::kGemm, target_named("sm_80"), tables);
    for (int64_t m = 1; m < 1500; ++m) {
      const Row* expected = nullptr;
      double least = 2;
      for (const Row& row : tables.rows) {
        const auto [low, high] = std::minmax(m, row.key.shape[2]);
        const double ratio = static_cast<double>(high) / static_cast<double>(low);
        if (ratio > least || (m % 2 != 0 && toy::catalog()[toy::kGemm].kernels[row.kernel].name == "even"))
          continue;
        least = ratio;
        expected = &row;
      }
      ASSERT_EQ(selector.choose({0, 8, m}, 108).value_or(Choice{}).row, expected) << "m=" << m << "\n"
                                                                                  << text;
    }
  }
}

}  // namespace
}  // namespace sennit::pack
