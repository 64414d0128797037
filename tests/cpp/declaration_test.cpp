// What follows from a declaration, for an op that has gained an option since its release.
#include <gtest/gtest.h>

#include "declaration/frame.h"
#include "declaration/signature.h"

namespace sennit::binding {
namespace {

struct Toy final : Call {
  const DLTensor* x = nullptr;
  const DLTensor* y = nullptr;
  const float* eps = nullptr;
  const int32_t* rounds = nullptr;

  void make_outputs(Outputs& outputs) override { outputs.make(y, {x->dtype, outputs.sizes("x", x)}); }
  void prepare(Context& /*context*/) override {}
  sennit_status run() override { return SENNIT_OK; }
};

const Declaration& toy() {
  static const Declaration& declared = []() -> const Declaration& {
    Declare<Toy> op("sennit_toy");
    op.input("x", op.call.x);
    op.option(Option{.name = "eps", .fallback = 0.5}, op.call.eps);
    op.option(Option{.name = "rounds", .fallback = 3, .least = 1, .most = 9, .revision = 1}, op.call.rounds);
    op.output("y", op.call.y);
    return op.declaration;
  }();
  return declared;
}

struct Numbers {
  int64_t next;

  static const DLTensor* tensor(const Field& /*field*/) { return nullptr; }
  static TensorList tensors(const Field& /*field*/) { return {}; }
  template <class T>
  std::optional<T> value(const Field& /*field*/) {
    if constexpr (std::is_arithmetic_v<T>) return static_cast<T>(next);
    return std::nullopt;
  }
};

TEST(Declaration, AGainedOptionGoesLastWithItsDefault) {
  const std::vector<Signature> forms = signatures_of(toy());
  EXPECT_EQ(forms.at(0).schema(), "sennit_toy(Tensor x, float eps, int rounds=3) -> (Tensor)");
  EXPECT_EQ(forms.at(1).schema(), "sennit_toy_out(Tensor x, float eps, Tensor(a!) y, int rounds=3) -> ()");
}

TEST(Declaration, TheReleasedShimIsTheSameOneCutShort) {
  const Signature now = signatures_of(toy()).at(0);
  EXPECT_EQ(now.at(0).shim_prototype("cpu"),
            "int32_t aoti_torch_cpu_sennit_toy(AtenTensorHandle x, double eps, AtenTensorHandle* result)");
  EXPECT_EQ(now.shim_prototype("cpu"),
            "int32_t aoti_torch_cpu_sennit_toy(AtenTensorHandle x, double eps, int64_t rounds, "
            "AtenTensorHandle* result) __asm__(\"aoti_torch_cpu_sennit_toy_r1\")");
}

TEST(Declaration, AnOptionReachesTheCStructOrIsLeftNull) {
  Frame frame(toy());
  Numbers two{2};
  frame.take(toy().fields.at(1), two);
  const auto& call = static_cast<const Toy&>(frame.call());
  EXPECT_EQ(*call.eps, 2.0F);
  EXPECT_EQ(call.rounds, nullptr);
  Numbers vast{int64_t{1} << 32};
  EXPECT_THROW(frame.take(toy().fields.at(2), vast), Error);
}

}  // namespace
}  // namespace sennit::binding
