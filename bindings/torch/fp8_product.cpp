#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <string>

#include "fp8_call.h"
#include "staging.h"

namespace sennit::binding::fp8 {
namespace {

constexpr size_t kMostProducts = SENNIT_FP8_MAX_PRODUCTS;
constexpr int64_t kFastAccum = 1;  // bits of `flags`
constexpr int64_t kBatchInvariant = 2;

struct Names {
  std::string b, scale_b, bias, scale_result, out;
};

Names names_with(const std::string& suffix) {
  return {"b" + suffix, "scale_b" + suffix, "bias" + suffix, "scale_result" + suffix, "out" + suffix};
}

const Names& names_in_list(size_t index) {
  static const auto all = [] {
    std::array<Names, kMostProducts> names;
    for (size_t i = 0; i < names.size(); ++i) names.at(i) = names_with(fmt::format("[{}]", i));
    return names;
  }();
  return all.at(index);
}

struct Sizes {
  int64_t m, n, k;
};

// None for operands that the C ABI will refuse.
std::optional<Sizes> sizes_of(const DLTensor& a, const DLTensor& b) {
  if (a.ndim != 2 || b.ndim != 2 || a.shape[1] != b.shape[0]) return std::nullopt;
  if (std::max({a.shape[0], a.shape[1], b.shape[1]}) > SENNIT_FP8_MAX_SIZE) return std::nullopt;
  return Sizes{.m = a.shape[0], .n = b.shape[1], .k = a.shape[1]};
}

// The C ABI takes fp32 scales, which hold every e8m0 value.
void widen(const char* name, OptionalTensor& scale) {
  if (!scale) return;
  const DLTensor view = view_of(name, *scale);
  if (view.dtype.code != kE8m0.code) return;
  Tensor wide = empty(view.device, kFloat32, shape_of(view));
  copy(*scale, wide);
  scale = std::move(wide);
}

// Whether `scale` has the block recipe's shape, and fits no simpler recipe.
bool is_by_block(const OptionalTensor& scale, std::array<int64_t, 2> by_block,
                 std::array<int64_t, 2> by_row) {
  return scale && by_block != by_row && scale->numel() != 1 && std::ranges::equal(scale->sizes(), by_block);
}

Tensor one(DLDevice device) {
  Tensor value = empty(device, kFloat32, {});
  torch::stable::fill_(value, 1);
  return value;
}

// The C ABI's block recipe needs both scales.
void supply_absent_scale(const DLTensor& a, Shared& shared, Product& product, const Names& names) {
  if (shared.scale_a.has_value() == product.scale_b.has_value()) return;
  const std::optional<Sizes> sizes = sizes_of(a, required_view(names.b.c_str(), product.b));
  if (!sizes) return;
  const auto [m, n, k] = *sizes;
  const int64_t k_blocks = ceil_div(k, kScaleBlock);
  if (is_by_block(shared.scale_a, {m, k_blocks}, {m, 1})) {
    product.scale_b = one(a.device);
  } else if (is_by_block(product.scale_b, {k_blocks, ceil_div(n, kScaleBlock)}, {1, n})) {
    shared.scale_a = one(a.device);
  }
}

void prepare_scales(const DLTensor& a, Shared& shared, Product& product, const Names& names) {
  widen("scale_a", shared.scale_a);
  widen(names.scale_b.c_str(), product.scale_b);
  supply_absent_scale(a, shared, product, names);
}

template <class Args>
void pass_shared(const Shared& shared, void* stream, Staging& staging, Args& args) {
  static constexpr int32_t kOn = 1;
  if ((shared.flags & ~(kFastAccum | kBatchInvariant)) != 0) {
    fail(SENNIT_INVALID_VALUE,
         "flags: expected a sum of 1 for fast accumulation and 2 for batch invariance, got {}", shared.flags);
  }
  args.stream = stream;
  args.use_fast_accum = (shared.flags & kFastAccum) != 0 ? &kOn : nullptr;
  args.batch_invariant = (shared.flags & kBatchInvariant) != 0 ? &kOn : nullptr;
  args.a = staging.input("a", shared.a, Form::kRows);
  args.scale_a = staging.input("scale_a", shared.scale_a, Form::kStrided);
}

void pass_product(const Product& product, const Names& names, Staging& staging,
                  sennit_fp8_scaled_mm_args& args) {
  args.b = staging.input(names.b.c_str(), product.b, Form::kColumns);
  args.scale_b = staging.input(names.scale_b.c_str(), product.scale_b, Form::kStrided);
  args.bias = staging.input(names.bias.c_str(), product.bias, Form::kElements);
  args.scale_result = staging.input(names.scale_result.c_str(), product.scale_result, Form::kStrided);
  args.out = staging.output(names.out.c_str(), product.out);
  args.amax_out = staging.output("amax_out", product.amax_out, Form::kStrided);
}

}  // namespace

Tensor allocate_result(const Shared& shared, const Product& product, OptionalType out_dtype) {
  const DLTensor a = required_view("a", shared.a);
  const Sizes sizes = sizes_of(a, required_view("b", product.b)).value_or(Sizes{});
  return empty(a.device, out_dtype ? dlpack_type("out_dtype", *out_dtype) : kBFloat16, {},
               {sizes.m, sizes.n});
}

void run(Shared& shared, Product& product) {
  static const Names names = names_with("");
  const DLTensor a = required_view("a", shared.a);
  DeviceScope scope(a.device);
  prepare_scales(a, shared, product, names);

  Staging staging;
  sennit::fp8::ScaledMmArgs args;
  pass_shared(shared, scope.stream(), staging, args);
  pass_product(product, names, staging, args);
  staging.run([&] { sennit::fp8::scaled_mm(args); });
}

void run(Shared& shared, std::span<Product> products) {
  if (products.size() > kMostProducts) {
    fail(SENNIT_INVALID_VALUE, "b: expected at most {} entries, got {}", kMostProducts, products.size());
  }
  const DLTensor a = required_view("a", shared.a);
  DeviceScope scope(a.device);
  for (size_t i = 0; i < products.size(); ++i) prepare_scales(a, shared, products[i], names_in_list(i));

  Staging staging;
  sennit::fp8::ScaledMmListArgs args;
  pass_shared(shared, scope.stream(), staging, args);
  std::array<const DLTensor*, kMostProducts> b{}, scale_b{}, bias{}, scale_result{},
      out{};  // NOLINT(*isolate*)
  for (size_t i = 0; i < products.size(); ++i) {
    sennit_fp8_scaled_mm_args own{};
    pass_product(products[i], names_in_list(i), staging, own);
    b.at(i) = own.b;
    scale_b.at(i) = own.scale_b;
    bias.at(i) = own.bias;
    scale_result.at(i) = own.scale_result;
    out.at(i) = own.out;
  }
  args.count = std::ssize(products);
  args.b = b.data();
  args.scale_b = scale_b.data();
  args.bias = bias.data();
  args.scale_result = scale_result.data();
  args.out = out.data();
  staging.run([&] { sennit::fp8::scaled_mm_list(args); });
}

}  // namespace sennit::binding::fp8
