// The FP8 GEMM, alone and as a list that shares `a`.
#include <algorithm>

#include "declaration/declaration.h"
#include "ops/gemm/shapes.h"

namespace sennit::binding {
namespace {

// The C ABI's block recipe needs both scales, so where one has only that recipe's shape, the other is 1.
void supply_absent_scale(Context& context, const DLTensor& a, const DLTensor& b, const DLTensor*& scale_a,
                         const DLTensor*& scale_b) {
  if ((scale_a == nullptr) == (scale_b == nullptr) || a.ndim != 2 || b.ndim != 2) return;
  const auto blocks = [](int64_t size) { return groups_of(128, size).value(); };
  const auto [m, k, n] = std::array{a.shape[0], a.shape[1], b.shape[1]};
  const std::array by_block =
      scale_a != nullptr ? std::array{m, blocks(k)} : std::array{blocks(k), blocks(n)};
  const std::array by_row = scale_a != nullptr ? std::array{m, int64_t{1}} : std::array{int64_t{1}, n};
  const Dims given = shape_of(scale_a != nullptr ? *scale_a : *scale_b);
  if (by_block == by_row || by_block[0] * by_block[1] == 1 || !std::ranges::equal(given, by_block)) return;
  (scale_a != nullptr ? scale_b : scale_a) = context.one();
}

template <class Args>
struct GemmCall : Call, Args {
  int64_t flags = 0;

  void prepare(Context& context) override {
    constexpr int64_t kFastAccum = 1;
    constexpr int64_t kBatchInvariant = 2;
    static constexpr int32_t kOn = 1;
    if ((flags & ~(kFastAccum | kBatchInvariant)) != 0) {
      fail(SENNIT_INVALID_VALUE,
           "flags: expected a sum of 1 for fast accumulation and 2 for batch invariance, got {}", flags);
    }
    this->stream = context.stream();
    this->use_fast_accum = (flags & kFastAccum) != 0 ? &kOn : nullptr;
    this->batch_invariant = (flags & kBatchInvariant) != 0 ? &kOn : nullptr;
  }
};

struct Gemm final : GemmCall<fp8::ScaledMmArgs> {
  ScalarType out_dtype;

  void make_outputs(Outputs& outputs) override {
    outputs.make(out, {out_dtype.value_or(kBFloat16),
                       gemm::result_shape(outputs.sizes("a", a), "b", outputs.sizes("b", b))});
  }

  void prepare(Context& context) override {
    GemmCall::prepare(context);
    supply_absent_scale(context, *a, *b, scale_a, scale_b);
  }

  sennit_status run() override { return sennit_fp8_scaled_mm(this); }
};

struct GemmList final : GemmCall<fp8::ScaledMmListArgs> {
  std::array<const DLTensor*, kMostListEntries> completed_scale_b{};

  void make_outputs(Outputs& outputs) override {
    for (int64_t i = 0; i < count; ++i) {
      gemm::result_shape(outputs.sizes("a", a), fmt::format("b[{}]", i), outputs.sizes("b", b[i]));
    }
  }

  void prepare(Context& context) override {
    GemmCall::prepare(context);
    for (int64_t i = 0; i < count; ++i) {
      supply_absent_scale(context, *a, *b[i], scale_a, completed_scale_b.at(i) = scale_b[i]);
    }
    scale_b = completed_scale_b.data();
  }

  sennit_status run() override { return sennit_fp8_scaled_mm_list(this); }
};

template <class Struct>
void declare_operands(Declare<Struct>& op) {
  op.input("a", op.call.a, Form::kRows);
  op.input("b", op.call.b, Form::kColumns);
  op.input("scale_a", op.call.scale_a, Form::kScales).optional();
  op.input("scale_b", op.call.scale_b, Form::kScales).optional();
  op.input("bias", op.call.bias, Form::kElements).optional();
  op.input("scale_result", op.call.scale_result, Form::kStrided).optional();
}

SENNIT_DECLARES void declare_gemm() {
  Declare<Gemm> op("sennit_fp8_scaled_mm");
  declare_operands(op);
  op.selector("out_dtype", op.call.out_dtype);
  op.input("flags", op.call.flags);
  op.output("out", op.call.out);
  op.output("amax_out", op.call.amax_out, Form::kStrided).optional().only_in_out_form();

  // It has no functional form, because AOTInductor passes a shim one argument for each tensor returned.
  Declare<GemmList> list("sennit_fp8_scaled_mm_list_out", Forms::kOut);
  list.list_length(list.call.count);
  declare_operands(list);
  list.input("flags", list.call.flags);
  list.output("out", list.call.out);
}

}  // namespace
}  // namespace sennit::binding
