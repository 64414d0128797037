// Each instruction set agrees with the scalar conversions of formats.h.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "core/simd_avx512.h"
#include "device/cpu/device.h"

namespace sennit {
namespace {

template <class T>
struct Conversions {
  void (*narrow)(const float*, size_t, T*);
  void (*widen)(const T*, size_t, float*);
  void (*round)(const float*, size_t, float*);
};

struct Probe {
  Conversions<BFloat16> bfloat16;
  Conversions<Float16> float16;
  void (*to_e4m3)(const float*, size_t, E4m3*);
  float (*largest_magnitude)(const float*, size_t);
  float (*scaled_sum)(const float*, size_t, float);
};

namespace plain {
using Isa = simd::Plain;
#include "core/simd_probe.h"
}  // namespace plain

#ifdef __x86_64__
SENNIT_BEGIN_AVX2
namespace avx2 {
using Isa = simd::Avx2;
#include "core/simd_probe.h"  // NOLINT(readability-duplicate-include)
}  // namespace avx2
SENNIT_END_AVX2
SENNIT_BEGIN_AVX512
namespace avx512 {
using Isa = simd::Avx512;
#include "core/simd_probe.h"  // NOLINT(readability-duplicate-include)
}  // namespace avx512
SENNIT_END_AVX512
#else
namespace avx2 = plain;
namespace avx512 = plain;
#endif

class Simd : public testing::TestWithParam<device::CpuIsa> {
 protected:
  void SetUp() override {
    if (GetParam() > device::cpu_isa()) GTEST_SKIP() << "this processor lacks the instruction set";
  }

  static const Probe& probe() {
    return *std::array{&plain::kProbe, &avx2::kProbe, &avx512::kProbe}.at(static_cast<size_t>(GetParam()));
  }
};

INSTANTIATE_TEST_SUITE_P(
    , Simd, testing::Values(device::CpuIsa::kPlain, device::CpuIsa::kAvx2, device::CpuIsa::kAvx512),
    [](const auto& test) { return (std::array{"Plain", "Avx2", "Avx512"}).at(test.index); });

// Every pattern of the high 20 bits, which hold each format's rounding bit, with and without a sticky bit.
std::vector<float> edge_cases() {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1U << 20U; ++high) {
    for (const uint32_t low : {0U, 1U, 0xFFFU}) values.push_back(bits_as<float>(high << 12U | low));
  }
  return values;
}

template <class A, class B>
bool same(A a, B b) {
  const auto first = static_cast<float>(a);
  const auto second = static_cast<float>(b);
  return bits_as<uint32_t>(first) == bits_as<uint32_t>(second) || (std::isnan(first) && std::isnan(second));
}

template <class T>
void expect_as_scalar(const Conversions<T>& vector) {
  const std::vector<float> values = edge_cases();
  std::vector<T> narrowed(values.size());
  std::vector<float> widened(values.size());
  std::vector<float> rounded(values.size());
  vector.narrow(values.data(), values.size(), narrowed.data());
  vector.widen(narrowed.data(), values.size(), widened.data());
  vector.round(values.data(), values.size(), rounded.data());
  for (size_t i = 0; i < values.size(); ++i) {
    const T expected(values[i]);
    ASSERT_TRUE(same(narrowed[i], expected) && same(widened[i], expected) && same(rounded[i], expected))
        << values[i];
  }
}

TEST_P(Simd, ConvertsBFloat16) { expect_as_scalar(probe().bfloat16); }

TEST_P(Simd, ConvertsFloat16) { expect_as_scalar(probe().float16); }

TEST_P(Simd, ConvertsToE4m3) {
  const std::vector<float> values = edge_cases();
  std::vector<E4m3> bytes(values.size());
  probe().to_e4m3(values.data(), values.size(), bytes.data());
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(bytes[i].bits, E4m3(values[i]).bits) << values[i];
}

TEST_P(Simd, FindsTheLargestMagnitudeInAnyLaneAndSkipsNans) {
  for (size_t largest = 0; largest < 16; ++largest) {
    for (size_t nan = 0; nan < 16; ++nan) {
      std::vector<float> values(16, 2);
      values[largest] = -5;
      values[nan] = NAN;
      ASSERT_EQ(probe().largest_magnitude(values.data(), 16), nan == largest ? 2 : 5);
    }
  }
}

TEST_P(Simd, SumsEveryLane) {
  std::vector<float> values(32);
  std::iota(values.begin(), values.end(), 1.0F);
  EXPECT_EQ(probe().scaled_sum(values.data(), 32, 3), 3 * 32 * 33 / 2);
}

}  // namespace
}  // namespace sennit
