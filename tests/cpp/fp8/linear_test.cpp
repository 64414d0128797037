// What only a C caller of a linear layer meets: the workspace, the cast's format, and strides.
#include "fp8/call.h"
#include "ops/gemm/catalog.h"
#include "ops/linear/check.h"

namespace sennit::fp8 {
namespace {

// Two batches, with ragged blocks of 32 by 32.
class Fp8Linear : public testing::Test {
 protected:
  static constexpr int64_t kM = 3, kG = 2, kN = 35, kK = 48;

  Fp8Linear() {
    for (size_t i = 0; i < scale_.bytes.size(); ++i) scale_.bytes[i] = 126 + i % 3;
    args_.x = &x_.tensor;
    args_.weight = &weight_.tensor;
    args_.scale = &scale_.tensor;
    args_.out = &out_.tensor;
    attach_workspace();
  }

  void attach_workspace() {
    workspace_.assign(workspace_size(args_), Buffer::kUnwritten);
    args_.workspace = workspace_.data();
    args_.workspace_bytes = workspace_.size();
  }

  // Values of x have three bits, so a cast with powers of two keeps them.
  [[nodiscard]] double value(int64_t row, int64_t column) const {
    double sum = 0;
    for (int64_t k = 0; k < kK; ++k) {
      const int code = scale_.bytes.at((row % kG * 2 + column / 32) * 2 + k / 32);
      const auto weight = static_cast<float>(element<E4m3>(weight_, (row % kG * kN + column) * kK + k));
      sum += std::ldexp(x_[row * kK + k] * weight, code - 127);
    }
    return sum;
  }

  [[nodiscard]] int64_t inexact_values() const {
    int64_t count = 0;
    for (int64_t i = 0; i < kM * kG * kN; ++i) count += out_[i] != value(i / kN, i % kN) ? 1 : 0;
    return count;
  }

  void expect_refused(const std::string& message) {
    EXPECT_NE(sennit_fp8_linear(&args_), SENNIT_OK);
    EXPECT_TRUE(std::string(sennit_last_error()).starts_with(message)) << sennit_last_error();
    EXPECT_TRUE(is_unwritten(out_));
    EXPECT_EQ(std::ranges::count(workspace_, Buffer::kUnwritten), std::ssize(workspace_));
  }

  Tensors tensors_;
  Buffer& x_ = tensors_.filled<float>(kFloat32, {kM, kG, kK});
  Buffer& weight_ = tensors_.filled<E4m3>(kE4m3, {kG, kN, kK});
  Buffer& scale_ = tensors_.blank(kE8m0, {kG, 2, 2});
  Buffer& out_ = tensors_.blank(kFloat32, {kM, kG, kN});
  std::vector<unsigned char> workspace_;
  LinearArgs args_;
};

TEST_F(Fp8Linear, TheCastTakesTheWeightsFormatUnlessOneIsGiven) {
  linear(args_);
  EXPECT_EQ(inexact_values(), 0);
  args_.scale_format = &kFloat32;
  x_.set(0, 1.875);  // whose scale is no power of two
  linear(args_);
  EXPECT_GT(inexact_values(), 0);
  args_.scale_format = &kE8m0;
  linear(args_);
  EXPECT_EQ(inexact_values(), 0);
}

TEST_F(Fp8Linear, OnlyACastNeedsAWorkspace) {
  --args_.workspace_bytes;
  expect_refused("workspace_bytes: expected at least " + std::to_string(workspace_.size()));
  args_.workspace = x_.bytes.data();
  args_.workspace_bytes = x_.bytes.size();
  expect_refused("workspace: overlaps x");
  args_.x = &tensors_.filled<E4m3>(kE4m3, {kM, kG, kK}).tensor;
  EXPECT_EQ(workspace_size(args_), 0U);
}

TEST_F(Fp8Linear, RequiredTensorsAndOptionsAreNamed) {
  const int32_t two = 2;
  args_.batch_invariant = &two;
  expect_refused("batch_invariant: expected 0 or 1, got 2");
  args_.scale_format = &kBFloat16;
  expect_refused("scale_format: expected float32 or float8_e8m0fnu, got bfloat16");
  args_.scale = nullptr;
  expect_refused("scale: required");
}

TEST_F(Fp8Linear, AGpuNeedsEachBatchAligned) {
  tensors_.move_to_gpu();
  weight_.reshape({kG, kN, kK}, {8, kK, 1});
  expect_refused("weight: expected strides [a multiple of 16, a multiple of 16 from 48, 1], got [8, 48, 1]");
}

TEST_F(Fp8Linear, ACheckpointsBlocksAreThePlainProductWithScalesThatTmaCanRead) {
  args_.x = &tensors_.filled<BFloat16>(kBFloat16, {5, 272}).tensor;
  args_.weight = &tensors_.filled<E4m3>(kE4m3, {136, 272}).tensor;
  args_.scale = &tensors_.filled<float>(kFloat32, {2, 3}).tensor;
  args_.out = &tensors_.blank(kBFloat16, {5, 136}).tensor;
  attach_workspace();
  const gemm::ProductParams p = linear::check_layer(args_).product;
  EXPECT_EQ(gemm::shape_of(p), (pack::Shape{static_cast<int64_t>(gemm::Recipe::kBlock), 136, 272, 5}));
  EXPECT_EQ(p.scale_a.row_stride, 1);
  EXPECT_EQ(p.scale_a.column_stride, 8);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(p.scale_a.data) % 16, 0U);
}

}  // namespace
}  // namespace sennit::fp8
