// What only a C caller of the experts meets: the workspace, and weights with gaps.
#include "fp8/call.h"

namespace sennit::moe {
namespace {

using fp8::Buffer;
using fp8::is_unwritten;

class MoeExperts : public testing::Test {
 protected:
  static constexpr int64_t kT = 5, kTopK = 2, kE = 3, kH = 64, kW = 32;

  MoeExperts() {
    for (size_t i = 0; i < down_.bytes.size(); ++i) down_.bytes[i] = i * 37 % 251;
    std::ranges::fill(down_scale_.bytes, 120);
    for (int64_t i = 0; i < kT * kTopK; ++i) ids_.at(i) = static_cast<int32_t>(i % (kE + 2) - 1);
    args_.x = &tensors_.filled<float>(kFloat32, {kT, kH}).tensor;
    args_.ids = ids_view_.get();
    args_.shares = &tensors_.filled<float>(kFloat32, {kT, kTopK}).tensor;
    args_.gate_up = &tensors_.filled<E4m3>(kE4m3, {kE, 2 * kW, kH}).tensor;
    args_.gate_up_scale = &tensors_.filled<float>(kFloat32, {kE, 2, 2}).tensor;
    args_.down = &down_.tensor;
    args_.down_scale = &down_scale_.tensor;
    args_.out = &out_.tensor;
    workspace_.assign(workspace_size(args_), Buffer::kUnwritten);
    args_.workspace = workspace_.data();
    args_.workspace_bytes = workspace_.size();
  }

  void expect_refused(const std::string& message) {
    EXPECT_NE(sennit_moe_experts(&args_), SENNIT_OK);
    EXPECT_TRUE(std::string(sennit_last_error()).starts_with(message)) << sennit_last_error();
    EXPECT_TRUE(is_unwritten(out_));
    EXPECT_EQ(std::ranges::count(workspace_, Buffer::kUnwritten), std::ssize(workspace_));
  }

  fp8::Tensors tensors_;
  Buffer& down_ = tensors_.blank(kUint8, {kE, kH, kW / 2});
  Buffer& down_scale_ = tensors_.blank(kE8m0, {kE, kH, kW / 32});
  Buffer& out_ = tensors_.blank(kFloat32, {kT, kH});
  std::array<int32_t, kT * kTopK> ids_{};
  TensorView ids_view_{ids_.data(), kCpu, kInt32, {kT, kTopK}};
  std::vector<unsigned char> workspace_;
  ExpertsArgs args_;
};

TEST_F(MoeExperts, TheWorkspacesStateAndAWeightsGapsChangeNothing) {
  experts(args_);
  const auto expected = out_.bytes;
  for (int64_t i = 0; i < kT * kH; ++i) ASSERT_TRUE(std::isfinite(out_[i]));
  EXPECT_NE(out_[0], 0);

  std::vector<unsigned char> apart(2 * down_.bytes.size(), 0x77);
  for (int64_t row = 0; row < kE * kH; ++row)
    std::copy_n(&down_.bytes.at(row * kW / 2), kW / 2, &apart.at(row * kW));
  const TensorView down(apart.data(), kCpu, kUint8, {kE, kH, kW / 2}, {kH * kW, kW, 1});
  args_.down = down.get();
  for (const int byte : {0, 0xFF}) {
    std::ranges::fill(workspace_, byte);
    experts(args_);
    EXPECT_EQ(out_.bytes, expected);
  }
}

TEST_F(MoeExperts, ASmallWorkspaceIsRefused) {
  --args_.workspace_bytes;
  expect_refused("workspace_bytes: expected at least");
}

TEST_F(MoeExperts, AScaleFormatThatIsNoTypeOfScaleIsRefused) {
  args_.scale_format = &kBFloat16;
  expect_refused("scale_format: expected float32 or float8_e8m0fnu, got bfloat16");
}

TEST_F(MoeExperts, APartOfASharedExpertIsRefused) {
  args_.shared_down = args_.down;
  expect_refused("shared_gate_up: required");
}

TEST(MoeWorkspace, GrowsWithTheSlotsAndNotWithTheExperts) {
  const auto bytes = [](int64_t tokens, int64_t top_k, int64_t experts) {
    const auto view = [](DLDataType type, std::vector<int64_t> shape) {
      return TensorView(bits_as<void*>(uintptr_t{4096}), kCpu, type, std::move(shape));
    };
    const TensorView views[]{view(kBFloat16, {tokens, 4096}), view(kInt32, {tokens, top_k}),
                             view(kE4m3, {experts, 4096, 4096}), view(kE4m3, {experts, 4096, 2048}),
                             view(kFloat32, {})};
    ExpertsArgs args;
    args.x = views[0].get();
    args.ids = views[1].get();
    args.gate_up = views[2].get();
    args.down = views[3].get();
    args.gate_up_scale = args.down_scale = views[4].get();
    return workspace_size(args);
  };
  EXPECT_EQ(bytes(0, 6, 256), 0U);
  EXPECT_LE(bytes(8192, 6, 1024) - bytes(8192, 6, 8), 1024 * sizeof(int32_t));
  EXPECT_LE(bytes(8192, 6, 256), size_t{8192} * (6 * (2 * 4096 + 2048) + 4096) * 102 / 100);
  EXPECT_GT(bytes(SENNIT_MOE_MAX_TOKENS, 32, 256), size_t{SENNIT_MOE_MAX_TOKENS} * 32 * 2 * 4096);
}

}  // namespace
}  // namespace sennit::moe
