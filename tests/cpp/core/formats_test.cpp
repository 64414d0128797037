// Every code of every format, and every point where rounding changes its mind.
#include "core/formats.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/fp8_scale.h"

namespace sennit {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A format as its specification gives it.
template <class Narrow, int kMantissa, int kBias, uint32_t kLargestCode, bool kInfinite>
struct Format {
  using Type = Narrow;
  static constexpr uint32_t kLargest = kLargestCode;
  static constexpr uint32_t kSign = 1U << (8 * sizeof(Narrow) - 1);
  static constexpr bool kHasInfinity = kInfinite;
  static constexpr bool kSaturates = sizeof(Narrow) == 1;

  static double value(uint32_t code) {
    const int exponent = static_cast<int>(code >> kMantissa);
    const double fraction = std::ldexp(code % (1U << kMantissa), -kMantissa);
    return exponent == 0 ? std::ldexp(fraction, 1 - kBias) : std::ldexp(1 + fraction, exponent - kBias);
  }

  static float decode(uint32_t code) {
    return static_cast<float>(bits_as<Narrow>(static_cast<decltype(Narrow::bits)>(code)));
  }

  static testing::AssertionResult rounds_to(float magnitude, uint32_t code) {
    if (Narrow(magnitude).bits == code && Narrow(-magnitude).bits == (code | kSign)) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << magnitude << " gave " << +Narrow(magnitude).bits << ", not " << code;
  }
};

template <class>
class Formats : public testing::Test {};

using AllFormats =
    testing::Types<Format<BFloat16, 7, 127, 0x7F7F, true>, Format<Float16, 10, 15, 0x7BFF, true>,
                   Format<E4m3, 3, 7, 0x7E, false>, Format<E5m2, 2, 15, 0x7B, true>>;
TYPED_TEST_SUITE(Formats, AllFormats);

TYPED_TEST(Formats, DecodeEveryCode) {
  using F = TypeParam;
  for (uint32_t code = 0; code < F::kSign; ++code) {
    const float positive = F::decode(code);
    const float negative = F::decode(code | F::kSign);
    if (code <= F::kLargest) {
      ASSERT_EQ(positive, F::value(code)) << code;
    } else if (F::kHasInfinity && code == F::kLargest + 1) {
      ASSERT_EQ(positive, kInfinity);
    } else {
      ASSERT_TRUE(std::isnan(positive)) << code;
    }
    ASSERT_EQ(bits_as<uint32_t>(negative), bits_as<uint32_t>(positive) | 0x80000000U) << code;
  }
}

TYPED_TEST(Formats, RoundToNearestEvenBetweenEveryPair) {
  using F = TypeParam;
  for (uint32_t code = 0; code <= F::kLargest; ++code) {
    const uint32_t next = F::kSaturates ? std::min(code + 1, F::kLargest) : code + 1;
    const auto tie = static_cast<float>((F::value(code) + F::value(code + 1)) / 2);
    ASSERT_TRUE(F::rounds_to(static_cast<float>(F::value(code)), code));
    ASSERT_TRUE(F::rounds_to(std::nextafter(tie, 0.0F), code));
    ASSERT_TRUE(F::rounds_to(tie, code % 2 == 0 ? code : next));
    ASSERT_TRUE(F::rounds_to(std::nextafter(tie, kInfinity), next));
  }
}

TYPED_TEST(Formats, OverflowSaturatesOnlyInFp8) {
  using F = TypeParam;
  const uint32_t code = F::kSaturates ? F::kLargest : F::kLargest + 1;
  EXPECT_TRUE(F::rounds_to(std::numeric_limits<float>::max(), code));
  EXPECT_TRUE(F::rounds_to(kInfinity, code));
  EXPECT_TRUE(F::rounds_to(std::numeric_limits<float>::denorm_min(), 0));
}

TYPED_TEST(Formats, NoNanPayloadRoundsToANumber) {
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(typename TypeParam::Type(bits_as<float>(nan))))) << nan;
  }
}

TEST(Fp8Scale, MapsTheLargestMagnitudeToTheFormatsAndHasAFloor) {
  EXPECT_EQ(fp8_scale(896, Type::kE4m3), 2);
  EXPECT_EQ(fp8_scale(480, Type::kE4m3Fnuz), 2);
  EXPECT_EQ(fp8_scale(57344, Type::kE5m2Fnuz), 1);
  EXPECT_TRUE(std::isnormal(fp8_scale(0, Type::kE5m2)));
  EXPECT_EQ(fp8_scale(1e-32F, Type::kE4m3), 1e-32F / 448);
  EXPECT_EQ(fp8_scale(0, Type::kE4m3, kDeepGemmSmallestAmax), 1e-4F / 448);
}

TEST(Fp8Scale, Ue8m0RoundsUpAllButPowersOfTwo) {
  for (uint32_t byte = 2; byte < 254; ++byte) {
    const float power = std::ldexp(1.0F, static_cast<int>(byte) - 127);
    ASSERT_EQ(ue8m0_value(byte), power);
    ASSERT_EQ(ue8m0_ceil(std::nextafter(power, 0.0F)), byte);
    ASSERT_EQ(ue8m0_ceil(power), byte);
    ASSERT_EQ(ue8m0_ceil(std::nextafter(power, kInfinity)), byte + 1);
  }
}

}  // namespace
}  // namespace sennit
