// The CPU back end, on both instruction sets.
#include "ops/mhc/cpu/run.h"

#include <gtest/gtest.h>

#include "mhc/reference.h"
#include "ops/mhc/check.h"

namespace sennit::mhc {
namespace {

using device::CpuIsa;
using reference::of_token;
using reference::Values;

void expect_close_in_l2(Values got, const Values& expected, DLDataType type, double bound,
                        double short_bound) {
  if (got.size() < 4096) bound = short_bound;
  if (type.code != kDLBfloat) bound = type.bits == 16 ? bound / 8 : 1e-5;
  for (size_t i = 0; i < got.size(); ++i) got[i] -= expected[i];
  EXPECT_LE(reference::rms(got, 0), bound * reference::rms(expected, 0));
}

void expect_mix(Problem& p, const char* name, int64_t token, const Values& expected) {
  const Values got = of_token(p, name, token);
  for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], expected[i], 1e-4) << name;
}

void expect_accurate(Problem& p) {
  for (int64_t token = 0; token < p.shape.tokens; ++token) {
    const Values rows = of_token(p, p.args.x != nullptr ? "new_residual" : "residual", token);
    if (p.args.x != nullptr)
      expect_close_in_l2(rows, reference::new_residual(p, token), p.shape.type, 2e-3, 4e-3);
    if (p.op == Op::kPost) continue;
    const Values pre = reference::sigmoids(reference::logits(p, rows, 0), 1, reference::kEps);
    expect_mix(p, "new_pre_mix", token, pre);
    const Values weights = p.args.pre_mix != nullptr ? of_token(p, "pre_mix", token) : pre;
    expect_close_in_l2(of_token(p, "y", token), reference::y(p, rows, weights), p.shape.type, 3e-3, 1.2e-2);
    if (p.op == Op::kHead) continue;
    expect_mix(p, "new_post_mix", token, reference::sigmoids(reference::logits(p, rows, 1), 2, 0));
    expect_mix(p, "new_comb_mix", token, reference::sinkhorn(reference::logits(p, rows, 2), p.shape.streams));
  }
}

// For contiguous scales, whose bytes are in the same order whether or not they are packed.
void expect_cast_of_y(Problem& p, int64_t size, bool power_of_two) {
  const Buffer& scales = p["y_scale"];
  const bool in_fp32 = scales.tensor.dtype.code == kDLFloat;
  const int64_t hidden = p.shape.hidden;
  int64_t group = 0;
  for (int64_t token = 0; token < p.shape.tokens; ++token) {
    const Values y = of_token(p, "y", token);
    for (int64_t start = 0; start < hidden; start += size, ++group) {
      const int64_t end = std::min(start + size, hidden);
      float largest = scales.tensor.dtype.code == kDLInt ? 1e-4F : 0x1p-110F;
      for (int64_t h = start; h < end; ++h) largest = std::max(largest, static_cast<float>(std::abs(y[h])));
      float scale = largest / 448;
      if (power_of_two) scale = static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
      ASSERT_EQ(in_fp32 ? scales[group] : std::ldexp(1.0, scales.bytes.at(group) - 127), scale);
      for (int64_t h = start; h < end; ++h) {
        ASSERT_EQ(p["y_fp8"].bytes.at(token * hidden + h), E4m3(static_cast<float>(y[h]) * (1 / scale)).bits);
      }
    }
  }
}

class MhcCpu : public testing::TestWithParam<CpuIsa> {
 protected:
  void SetUp() override {
    if (GetParam() > device::cpu_isa()) GTEST_SKIP() << "this processor lacks the instruction set";
  }

  static void run(Problem& p, int threads = 1) {
    const sennit_cpu_stream stream{sizeof stream, threads, nullptr, nullptr};
    run_on_cpu(CheckedCall(p.op, p.args).params(), device::CpuStream(&stream), GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(, MhcCpu, testing::Values(CpuIsa::kPlain, CpuIsa::kAvx2, CpuIsa::kAvx512),
                         [](const auto& test) {
                           return (std::array{"Plain", "Avx2", "Avx512"}).at(test.index);
                         });

TEST_P(MhcCpu, EveryOpTypeAndNumberOfStreams) {
  for (const Op op : kOps) {
    for (const DLDataType type : {kBFloat16, kFloat16, kFloat32}) {
      for (int64_t streams = 1; streams <= kMaxStreams; ++streams) {
        SCOPED_TRACE(testing::Message() << "op " << static_cast<int>(op) << ", " << streams << " streams");
        Problem p(op, {5, streams, 77, type});
        run(p);
        expect_accurate(p);
      }
    }
  }
}

TEST_P(MhcCpu, EveryTailOfAVectorAGroupAndAPanel) {
  for (const DLDataType type : {kBFloat16, kFloat16, kFloat32}) {
    for (const int64_t hidden : {1, 2, 3, 4, 5, 6, 7, 8, 9, 31, 33, 127, 128, 129, 511, 512, 513, 1027}) {
      for (const DLDataType scales : {kFloat32, kE8m0}) {
        SCOPED_TRACE(hidden);
        Problem p(Op::kPostPre, {2, hidden % 2 == 0 ? 4 : 1, hidden, type});
        p.quantize(scales);
        run(p);
        expect_accurate(p);
        expect_cast_of_y(p, scales.bits == 8 ? 32 : 128, scales.bits == 8);
      }
    }
  }
}

TEST_P(MhcCpu, PowersOfTwoForGroupsOf128InEitherType) {
  for (const int64_t hidden : {1, 32, 33, 128, 129, 1027}) {
    for (const DLDataType scales : {kFloat32, kE8m0}) {
      SCOPED_TRACE(hidden);
      Problem p(Op::kHead, {.hidden = hidden});
      p.quantize(scales, 128);
      if (scales.bits == 32) p.args.scale_format = &kE8m0;
      run(p);
      expect_cast_of_y(p, 128, true);
    }
  }
}

TEST_P(MhcCpu, ShiftedAndWithEachNormWeight) {
  for (const Op op : {Op::kPostPre, Op::kHead}) {
    Problem p(op, {21, 4, 200});
    p.shift();
    for (const DLTensor* weight :
         {p.input("norm_weight", kFloat32, {200}), static_cast<const DLTensor*>(nullptr)}) {
      p.args.norm_weight = weight;
      run(p);
      expect_accurate(p);
    }
  }
}

TEST_P(MhcCpu, Fp32StaysAccurateInTheWidestRow) {
  Problem p(Op::kPostPre, {1, 1, SENNIT_MHC_MAX_HIDDEN, kFloat32});
  run(p);
  expect_accurate(p);
}

TEST_P(MhcCpu, PackedScalesAndTheirSharedCopy) {
  Problem p(Op::kPre, {35, 2, 256});
  const int32_t block_m = 34;
  p.quantize(kInt32);
  p.args.shared_block_m = &block_m;
  p.args.y_shared_scale = p.output("y_shared_scale", kInt32, {129, 2});
  p["y_shared_scale"].reshape({129, 2}, {1, 129});
  run(p);
  expect_cast_of_y(p, 32, true);
  std::vector<unsigned char> expected(p["y_shared_scale"].bytes.size(), Buffer::kUnwritten);
  for (size_t token = 0; token < 35; ++token) {
    const size_t row = token == 34 ? 128 : token % 32 * 4 + token / 32;
    for (size_t word = 0; word < 2; ++word) {
      std::memcpy(&expected[(word * 129 + row) * 4], &p["y_scale"].bytes[(token * 2 + word) * 4], 4);
    }
  }
  EXPECT_EQ(p["y_shared_scale"].bytes, expected);
}

TEST_P(MhcCpu, BitsDependOnNeitherThreadsNorTheBatch) {
  const Shape shape{53, 4, 2050};
  Problem whole(Op::kPostPre, shape);
  run(whole);
  for (const int threads : {2, 5, 64}) {
    Problem p(Op::kPostPre, shape);
    run(p, threads);
    EXPECT_TRUE(p.contents() == whole.contents()) << threads << " threads";
  }
  Problem singly(Op::kPostPre, shape);
  for (int64_t token = 0; token < shape.tokens; ++token) {
    for (auto& [name, buffer] : singly.buffers) {
      if (name == "fn" || buffer.shape.size() == 1) continue;
      buffer.shape[0] = 1;
      buffer.tensor.byte_offset = token * buffer.bytes.size() / shape.tokens;
    }
    run(singly);
  }
  EXPECT_TRUE(singly.contents() == whole.contents());
}

TEST(MhcCpuStream, RunsOnTheCallersPoolInAnyOrder) {
  const Shape shape{40, 4, 2048};
  Problem expected(Op::kPostPre, shape);
  ASSERT_EQ(expected.call(), SENNIT_OK);

  std::vector<int32_t> counts;
  const auto backwards = [](void* pool, int32_t count, void (*task)(void*, int32_t), void* closure) {
    static_cast<std::vector<int32_t>*>(pool)->push_back(count);
    while (count > 0) task(closure, --count);
  };
  sennit_cpu_stream stream{sizeof stream, 3, backwards, &counts};
  Problem p(Op::kPostPre, shape);
  p.args.stream = &stream;
  ASSERT_EQ(p.call(), SENNIT_OK);
  EXPECT_EQ(counts, std::vector<int32_t>{3});
  EXPECT_TRUE(p.contents() == expected.contents());

  Problem tiny(Op::kPostPre, {});
  tiny.args.stream = &stream;
  ASSERT_EQ(tiny.call(), SENNIT_OK);
  EXPECT_EQ(counts.size(), 1U) << "a call that small should stay on its own thread";
}

}  // namespace
}  // namespace sennit::mhc
