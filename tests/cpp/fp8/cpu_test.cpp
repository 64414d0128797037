// The CPU back end, on both instruction sets.
#include <cmath>

#include "fp8/call.h"
#include "ops/gemm/check.h"
#include "ops/gemm/cpu/run.h"
#include "ops/quantize/check.h"
#include "ops/quantize/cpu/run.h"

namespace sennit::fp8 {
namespace {

using device::CpuIsa;

class Fp8Cpu : public testing::TestWithParam<CpuIsa> {
 protected:
  void SetUp() override {
    if (GetParam() > device::cpu_isa()) GTEST_SKIP() << "needs AVX2";
  }

  void multiply(const ScaledMmArgs& args) const {
    gemm::run_on_cpu(gemm::CheckedProducts(args).params(), device::CpuStream(&stream_), GetParam());
  }

  void cast(const QuantizeArgs& args) const {
    quantize::run_on_cpu(quantize::check_cast(args).params, device::CpuStream(&stream_), GetParam());
  }

  // Every fp32 whose low half is zero, or just off it, leaves as the bias of a product with no K.
  template <class T>
  void expect_casts_as_the_scalar_does(DLDataType type) {
    const int64_t n = 3 << 16;
    Product p(1, n, 0);
    Buffer& bias = p.tensors.blank(kFloat32, {n});
    for (int64_t i = 0; i < n; ++i)
      bias.set(i, bits_as<float>(static_cast<uint32_t>((i / 3 << 16) + i % 3 - 1)));
    Buffer& out = p.tensors.blank(type, {1, n});
    p.args.bias = &bias.tensor;
    p.args.out = &out.tensor;
    multiply(p.args);
    for (int64_t i = 0; i < n; ++i) {
      const auto got = static_cast<float>(element<T>(out, i));
      const auto expected = static_cast<float>(T(element<float>(bias, i)));
      ASSERT_TRUE(got == expected || (std::isnan(got) && std::isnan(expected))) << bias[i] << " gave " << got;
    }
  }

  template <class T>
  void expect_reads_as_the_scalar_does(DLDataType type) {
    Product p(256, 1, 8);
    p.a.tensor.dtype = type;
    std::ranges::fill(p.a.bytes, 0);
    for (int code = 0; code < 256; ++code) p.a.bytes[code * 8 + code % 8] = code;
    std::ranges::fill(p.b.bytes, E5m2(1.0F).bits);
    p.args.scale_a = p.args.scale_b = p.args.bias = nullptr;
    multiply(p.args);
    for (int code = 0; code < 256; ++code) {
      const auto expected = static_cast<float>(bits_as<T>(static_cast<uint8_t>(code)));
      ASSERT_TRUE(p.out[code] == expected || (std::isnan(p.out[code]) && std::isnan(expected))) << code;
    }
  }

  sennit_cpu_stream stream_{
      .struct_size = sizeof stream_, .threads = 3, .parallel_for = nullptr, .pool = nullptr};
};

TEST_P(Fp8Cpu, ProductsAreExactAtTheEdgesOfTilesPanelsAndPatches) {
  for (const auto [m, n, k] : std::vector<std::array<int64_t, 3>>{
           {1, 1, 1}, {3, 2, 0}, {5, 13, 7}, {4, 131, 129}, {65, 97, 520}, {70, 200, 1031}}) {
    const Product p(m, n, k);
    multiply(p.args);
    double amax = 0;
    for (int64_t i = 0; i < m * n; ++i) {
      ASSERT_EQ(p.out[i], p.value(i / n, i % n)) << m << " " << n << " " << k << " at " << i;
      amax = std::max(amax, std::abs(p.out[i]));
    }
    EXPECT_EQ(p.amax[0], amax);
  }
}

TEST_P(Fp8Cpu, ResultsAreCastAsTheScalarFormatsCastThem) {
  expect_casts_as_the_scalar_does<E4m3>(kE4m3);
  expect_casts_as_the_scalar_does<E5m2>(kE5m2);
  expect_casts_as_the_scalar_does<E4m3Fnuz>(kE4m3Fnuz);
  expect_casts_as_the_scalar_does<E5m2Fnuz>(kE5m2Fnuz);
}

TEST_P(Fp8Cpu, EveryCodeIsReadAsTheScalarFormatsReadIt) {
  expect_reads_as_the_scalar_does<E4m3>(kE4m3);
  expect_reads_as_the_scalar_does<E5m2>(kE5m2);
  expect_reads_as_the_scalar_does<E4m3Fnuz>(kE4m3Fnuz);
  expect_reads_as_the_scalar_does<E5m2Fnuz>(kE5m2Fnuz);
}

TEST_P(Fp8Cpu, EachBlockIsCastWithItsOwnScale) {
  constexpr int64_t kRows = 131;
  constexpr int64_t kColumns = 1029;
  for (const auto block :
       std::vector<std::array<int64_t, 2>>{{-1, -1}, {1, -1}, {1, 32}, {1, 128}, {128, 128}}) {
    const int64_t height = block[0] < 0 ? kRows : block[0];
    const int64_t width = block[1] < 0 ? kColumns : block[1];
    const int64_t across = ceil_div(kColumns, width);
    Tensors tensors;
    Buffer& x = tensors.blank(kFloat16, {kRows, kColumns});
    Buffer& q = tensors.blank(kE4m3, {kRows, kColumns});
    Buffer& scale = tensors.blank(kFloat32, {ceil_div(kRows, height), across});
    const auto block_of = [&](int64_t i) { return i / kColumns / height * across + i % kColumns / width; };
    std::vector<float> amax(scale.bytes.size() / sizeof(float));
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      x.set(i, std::sin(static_cast<float>(i)) * static_cast<float>(1 + i % 997));
      amax[block_of(i)] = std::max(amax[block_of(i)], std::abs(static_cast<float>(x[i])));
    }
    QuantizeArgs args;
    args.x = &x.tensor;
    args.block = block.data();
    args.q = &q.tensor;
    args.scale = &scale.tensor;
    cast(args);
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      const float expected = amax[block_of(i)] / 448;
      ASSERT_EQ(scale[block_of(i)], expected) << i;
      ASSERT_EQ(q.bytes[i], E4m3(static_cast<float>(x[i]) * (1 / expected)).bits) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Isa, Fp8Cpu, testing::Values(CpuIsa::kPlain, CpuIsa::kAvx2),
                         [](const auto& isa) { return isa.param == CpuIsa::kPlain ? "Plain" : "Avx2"; });

}  // namespace
}  // namespace sennit::fp8
