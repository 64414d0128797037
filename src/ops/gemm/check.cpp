#include "ops/gemm/check.h"

#include <optional>
#include <string>

#include "core/status.h"
#include "ops/gemm/shapes.h"

namespace sennit::gemm {
namespace {

using OptionalArgument = std::optional<Argument>;

// What differs between the products of a list.
template <class T>
struct PerProduct {
  T b, scale_b, bias, scale_result, out, amax_out;
};
using Names = PerProduct<std::string>;
using Tensors = PerProduct<const DLTensor*>;

Names names_with(const std::string& suffix) {
  return {"b" + suffix,   "scale_b" + suffix, "bias" + suffix, "scale_result" + suffix,
          "out" + suffix, "amax_out" + suffix};
}

const Names& names_in_list(size_t index) {
  static const auto all = [] {
    std::array<Names, SENNIT_FP8_MAX_PRODUCTS> names;
    for (size_t i = 0; i < names.size(); ++i) names[i] = names_with(fmt::format("[{}]", i));
    return names;
  }();
  return all.at(index);
}

OptionalArgument optional_fp32(const char* name, const DLTensor* tensor) {
  if (tensor == nullptr) return std::nullopt;
  const Argument argument(name, tensor);
  argument.expect_type({Type::kFloat32});
  return argument;
}

bool is_single(const OptionalArgument& scale) { return !scale || scale->elements() == 1; }

bool fits(const OptionalArgument& scale, int64_t rows, int64_t columns) {
  return is_single(scale) || scale->has_shape({{}, {rows, columns}});
}

// The simplest recipe that fits. With K <= 128 or M = 1 several may, and then they give each element of
// a and b the same scale.
Recipe recipe_of(const OptionalArgument& scale_a, const OptionalArgument& scale_b, const Names& names,
                 const ProductParams& p) {
  if (is_single(scale_a) && is_single(scale_b)) return Recipe::kTensor;
  if (fits(scale_a, p.m, 1) && fits(scale_b, 1, p.n)) return Recipe::kRow;
  const int k_blocks = ceil_div(p.k, kScaleBlock);
  const int n_blocks = ceil_div(p.n, kScaleBlock);
  if (scale_a && scale_b && fits(scale_a, p.m, k_blocks) && fits(scale_b, k_blocks, n_blocks)) {
    return p.k > 0 ? Recipe::kBlock : Recipe::kTensor;  // with no K there are no scales to read
  }
  const auto text = [](const OptionalArgument& scale) { return scale ? dims_text(scale->shape()) : "none"; };
  fail(SENNIT_INVALID_VALUE,
       "scale_a and {0}: for [{1}, {2}] by [{2}, {3}], expected one value each, [{1}, 1] and [1, {3}], or "
       "[{1}, {4}] and [{4}, {5}], got {6} and {7}",
       names.scale_b, p.m, p.k, p.n, k_blocks, n_blocks, text(scale_a), text(scale_b));
}

Strided<const float> locate_scale(const OptionalArgument& scale, Footprint& footprint) {
  if (!scale) return {};
  const auto* data = static_cast<const float*>(footprint.strided(*scale, 1, false));
  if (scale->elements() <= 1) return {.data = data, .row_stride = 0, .column_stride = 0};
  const auto stride = [&](int d) { return scale->shape()[d] > 1 ? scale->stride(d) : 0; };
  return {.data = data, .row_stride = stride(0), .column_stride = stride(1)};
}

// An operand is lines of K adjacent bytes. Returns the first, and sets the stride between them.
const uint8_t* locate_operand(const Argument& matrix, int k_dimension, Footprint& footprint,
                              int64_t& stride) {
  const int64_t k = matrix.shape()[k_dimension];
  const int64_t alignment =
      footprint.device().device_type != kDLCPU && k % fp8::kGpuAlignment == 0 ? fp8::kGpuAlignment : 1;
  const auto* data = static_cast<const uint8_t*>(footprint.strided(matrix, alignment, false));
  stride = data != nullptr && matrix.shape()[1 - k_dimension] > 1 ? matrix.stride(1 - k_dimension) : k;
  if (data == nullptr) return nullptr;
  if ((k > 1 && matrix.stride(k_dimension) != 1) || stride < k || stride % alignment != 0) {
    const std::string line =
        alignment > 1 ? fmt::format("a multiple of {} from {}", alignment, k) : fmt::format("at least {}", k);
    fail(SENNIT_INVALID_VALUE, "{}: expected strides [{}, {}], got [{}, {}]", matrix.name(),
         k_dimension == 0 ? "1" : line, k_dimension == 0 ? line : "1", matrix.stride(0), matrix.stride(1));
  }
  return data;
}

void* locate_value(const std::string& name, const DLTensor* tensor, Footprint& footprint, bool written) {
  const OptionalArgument value = optional_fp32(name.c_str(), tensor);
  if (!value) return nullptr;
  fp8::expect_one_value(*value);
  return footprint.strided(*value, 1, written);
}

int32_t flag(const char* name, const int32_t* given) {
  const int32_t value = given != nullptr ? *given : 0;
  if (value != 0 && value != 1) fail(SENNIT_INVALID_VALUE, "{}: expected 0 or 1, got {}", name, value);
  return value;
}

// Checks what a call's products share, and then each product against that and against the others.
class Checker {
 public:
  template <class Args>
  explicit Checker(const Args& args)
      : a_("a", args.a), scale_a_(optional_fp32("scale_a", args.scale_a)), footprint_(a_, false) {
    check_operand("a", "[M, K]", a_.sizes());
    shared_.a_type = fp8::expect_fp8(a_);
    shared_.m = static_cast<int32_t>(a_.shape()[0]);
    shared_.k = static_cast<int32_t>(a_.shape()[1]);
    shared_.a = locate_operand(a_, 1, footprint_, shared_.a_stride);
    if (is_single(scale_a_) || scale_a_->shape().size() == 2) {  // any other fits no recipe
      shared_.scale_a = locate_scale(scale_a_, footprint_);
    }
    flag("use_fast_accum", args.use_fast_accum);  // a permission that no kernel takes up
    shared_.batch_invariant = flag("batch_invariant", args.batch_invariant);
  }

  [[nodiscard]] DLDevice device() const { return footprint_.device(); }

  ProductParams product(const Tensors& tensors, const Names& names) {
    ProductParams p = shared_;
    const Argument b(names.b.c_str(), tensors.b);
    const TensorShape result = result_shape(a_.sizes(), names.b, b.sizes());
    check_b(b, p);
    const OptionalArgument scale_b = optional_fp32(names.scale_b.c_str(), tensors.scale_b);
    p.recipe = recipe_of(scale_a_, scale_b, names, p);
    p.scale_b = locate_scale(scale_b, footprint_);
    if (tensors.bias != nullptr) check_bias({names.bias.c_str(), tensors.bias}, p);
    p.scale_result =
        static_cast<const float*>(locate_value(names.scale_result, tensors.scale_result, footprint_, false));
    check_out({names.out.c_str(), tensors.out}, result, p);
    p.amax = static_cast<float*>(locate_value(names.amax_out, tensors.amax_out, footprint_, true));
    return p;
  }

 private:
  void check_b(const Argument& b, ProductParams& p) {
    p.b_type = fp8::expect_fp8(b);
    p.n = static_cast<int32_t>(b.shape()[1]);
    p.b = locate_operand(b, 0, footprint_, p.b_stride);
  }

  void check_bias(const Argument& bias, ProductParams& p) {
    p.bias_type = bias.expect_type({Type::kBFloat16, Type::kFloat16, Type::kFloat32});
    if (!bias.has_shape({{}, {1, p.n}})) bias.expect_shape({{}, {p.n}});
    p.bias = footprint_.read(bias);
  }

  void check_out(const Argument& out, const TensorShape& result, ProductParams& p) {
    p.out_type = fp8::expect_own_kind(out, {Type::kBFloat16, Type::kFloat16, Type::kFloat32, Type::kE4m3,
                                            Type::kE5m2, Type::kE4m3Fnuz, Type::kE5m2Fnuz});
    out.expect_shape(result);
    p.out = footprint_.write(out, fp8::kGpuAlignment);
  }

  Argument a_;
  OptionalArgument scale_a_;
  Footprint footprint_;
  ProductParams shared_{};
};

}  // namespace

CheckedProducts::CheckedProducts(const sennit_fp8_scaled_mm_args& args) {
  static const Names names = names_with("");
  Checker checker(args);
  device_ = checker.device();
  keep(checker.product({args.b, args.scale_b, args.bias, args.scale_result, args.out, args.amax_out}, names));
}

CheckedProducts::CheckedProducts(const sennit_fp8_scaled_mm_list_args& args) {
  if (args.count < 0 || args.count > SENNIT_FP8_MAX_PRODUCTS) {
    fail(SENNIT_INVALID_VALUE, "count: expected 0 to {}, got {}", SENNIT_FP8_MAX_PRODUCTS, args.count);
  }
  Checker checker(args);
  device_ = checker.device();
  for (size_t i = 0; std::cmp_less(i, args.count); ++i) {
    const auto entry = [i](const DLTensor* const* list) { return list != nullptr ? list[i] : nullptr; };
    keep(checker.product({entry(args.b), entry(args.scale_b), entry(args.bias), entry(args.scale_result),
                          entry(args.out), entry(args.amax_out)},
                         names_in_list(i)));
  }
}

void CheckedProducts::keep(const ProductParams& params) {
  if (params.out != nullptr || params.amax != nullptr) params_.at(count_++) = params;
}

}  // namespace sennit::gemm
