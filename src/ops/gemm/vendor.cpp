#include "ops/gemm/vendor.h"

#include "core/status.h"
#include "core/tensor.h"
#include "ops/gemm/portable/params.h"
#include "ops/gemm/shapes.h"

namespace sennit::gemm {
namespace {

using portable::kSmallSide;

// Up to here the portable kernel costs less than the launch that adds a bias.
constexpr int32_t kTwoSmallTiles = 2 * kSmallSide;
// The vendors' kernels for row and block scales have large tiles, so a small result leaves SMs idle. On an
// H100 the portable kernel is ahead up to so many of its own.
constexpr int32_t kMostSmallTiles = 384;
// With a shorter K, two more passes over the result in fp32 cost what the vendor's product gains.
constexpr int32_t kLeastKForBiasApart = 1024;
constexpr int32_t kNMultiple = 16;
constexpr int32_t kCuda12_9 = 12090;

// As in PyTorch 2.11: native/cuda/ScaledBlas.cpp and RowwiseScaledMM.cu. The first that fits is taken.
// Some limits are not checked there, and a call past them gives a wrong result:
//  - CUTLASS's kernels write bf16 into an fp16 result that has no bias, and Ada's takes K for each stride.
//  - cuBLASLt reads 128x128 scales with their K padded to a multiple of 4, and PyTorch takes no padding.
// gfx950's MXFP8 is left out, because the layout of its scales depends on the release of ROCm.
constexpr auto kRules = std::to_array<VendorRule>({
    {.recipe = SENNIT_FP8_VENDOR_TENSOR,
     .families = {"sm_89", "sm_90", "sm_100", "sm_120"},
     .library = "cuBLASLt",
     .e5m2 = E5m2::kEither},
    {.recipe = SENNIT_FP8_VENDOR_TENSOR, .families = {"gfx942", "gfx950"}, .library = "hipBLASLt"},
    {.recipe = SENNIT_FP8_VENDOR_ROW,
     .families = {"sm_90"},
     .library = "cuBLASLt",
     .least_cuda = kCuda12_9,
     .e5m2 = E5m2::kA},
    {.recipe = SENNIT_FP8_VENDOR_ROW,
     .families = {"sm_89", "sm_90", "sm_100", "sm_120"},
     .library = "CUTLASS",
     .e5m2 = E5m2::kA,
     .is_narrow = true},
    {.recipe = SENNIT_FP8_VENDOR_ROW,
     .families = {"gfx942", "gfx950"},
     .library = "hipBLASLt",
     .is_narrow = true},
    {.recipe = SENNIT_FP8_VENDOR_128X128,
     .families = {"sm_90"},
     .library = "cuBLASLt",
     .least_cuda = kCuda12_9,
     .m_multiple = 4,
     .k_multiple = 4 * kScaleBlock},
    {.recipe = SENNIT_FP8_VENDOR_1X128,
     .families = {"sm_90"},
     .library = "cuBLASLt",
     .least_cuda = kCuda12_9,
     .m_multiple = 4,
     .k_multiple = kScaleBlock},
    {.recipe = SENNIT_FP8_VENDOR_MXFP8,
     .families = {"sm_100", "sm_120"},
     .library = "cuBLASLt",
     .k_multiple = kScaleBlock},
});

struct VendorRecipe {
  const char* name;
  Recipe serves;
  ScaleBlocks blocks;
};

// In the order of sennit_fp8_vendor_recipe.
constexpr auto kRecipes = std::to_array<VendorRecipe>({
    {"vendor_tensor", Recipe::kTensor, {kPerTensor, kPerTensor}},
    {"vendor_row", Recipe::kRow, {kPerLine, kPerLine}},
    {"vendor_128x128", Recipe::kBlock, {k1x128, k128x128}},
    {"vendor_1x128", Recipe::kBlock, {k1x128, k1x128}},
    {"vendor_mxfp8", Recipe::kBlock, {k1x32, k1x32}},
});

// Whether strides of zero make scales for `given` into those for `wanted`.
bool broadcasts(ScaleBlock given, ScaleBlock wanted) {
  const auto side = [](int32_t from, int32_t to) { return from == to || from == ScaleBlock::kWhole; };
  return side(given.lines_log2, wanted.lines_log2) && side(given.depth_log2, wanted.depth_log2);
}

bool takes_scales(const VendorRule& rule, const ProductParams& p, const VendorQuery& query) {
  const VendorRecipe& recipe = kRecipes.at(rule.recipe);
  if (p.recipe != recipe.serves) return false;
  if (rule.recipe == SENNIT_FP8_VENDOR_MXFP8) {  // every block is made of whole ones of 1x32
    return (p.format_a.type == Type::kE8m0 || query.scale_a_may_be_e8m0) && p.format_b.type == Type::kE8m0;
  }
  return p.recipe != Recipe::kBlock ||
         (broadcasts(p.format_a.block, recipe.blocks.a) && broadcasts(p.format_b.block, recipe.blocks.b));
}

bool takes_operands(const VendorRule& rule, const ProductParams& p) {
  if (p.m % rule.m_multiple != 0 || p.k % rule.k_multiple != 0) return false;
  if (rule.is_narrow && (p.a_stride != p.k || p.b_stride != p.k)) return false;
  if (is_e4m3(p.b_type)) return is_e4m3(p.a_type) || rule.e5m2 != E5m2::kNeither;
  return is_e4m3(p.a_type) && rule.e5m2 == E5m2::kEither;
}

// The vendor's epilogue takes a bias only in the result's type, and of 16 bits.
bool adds_bias_apart(const ProductParams& p) {
  return p.bias != nullptr && (p.bias_type != p.out_type || p.out_type == Type::kFloat32);
}

bool takes_result(const VendorRule& rule, const ProductParams& p) {
  return !rule.is_narrow || (p.out_type == Type::kBFloat16 && !adds_bias_apart(p));
}

bool is_worth_it(const VendorRule& rule, const ProductParams& p) {
  if (adds_bias_apart(p)) return p.m > kTwoSmallTiles && p.k >= kLeastKForBiasApart;
  const int64_t small_tiles = ceil_div<int64_t>(p.m, kSmallSide) * ceil_div<int64_t>(p.n, kSmallSide);
  return rule.recipe == SENNIT_FP8_VENDOR_TENSOR || p.m > kTwoSmallTiles || small_tiles > kMostSmallTiles;
}

// What no rule serves. Some of the vendors' kernels count elements in 32 bits.
bool is_only_ours(const ProductParams& p) {
  const auto is_vast = [](int64_t lines, int64_t stride) { return lines > INT32_MAX / stride; };
  return p.batch_invariant != 0 || p.batches != 1 || p.amax != nullptr || p.scale_result != nullptr ||
         type_bytes(p.out_type) == 1 || p.m == 0 || p.n == 0 || p.k == 0 || p.n % kNMultiple != 0 ||
         is_vast(p.m, p.a_stride) || is_vast(p.n, p.b_stride) || is_vast(p.m, p.n);
}

// One side's scales, as sennit_fp8_vendor_product has them.
struct VendorScales {
  VendorScales(const void* data, MatrixStrides strides, ScaleFormat format, ScaleBlock block, int64_t lines,
               int64_t k, DLDevice device)
      : sides{int64_t{1} << block.lines_log2, int64_t{1} << block.depth_log2},
        view(const_cast<void*>(data), device, dlpack_of(format.type),
             {ceil_div(lines, sides[0]), ceil_div(k, sides[1])},
             {format.block.lines_log2 == ScaleBlock::kWhole ? 0 : strides.row,
              format.block.depth_log2 == ScaleBlock::kWhole ? 0 : strides.column}) {}

  std::array<int64_t, 2> sides;
  TensorView view;
};

}  // namespace

const pack::KernelSpec& VendorRule::as_kernel() const {
  static const auto* const kernels = [] {  // never destroyed, like the catalog
    auto* all = new std::vector<pack::KernelSpec>;
    for (const VendorRecipe& each : kRecipes) all->push_back({.name = each.name, .source = {}});
    return all;
  }();
  return kernels->at(recipe);
}

std::string VendorRule::needs() const {
  std::string text = is_narrow ? "a result in bf16, operands with no padding" : "a result of 16 or 32 bits";
  if (recipe == SENNIT_FP8_VENDOR_MXFP8) text += ", scales in e8m0";
  if (least_cuda != 0) text += fmt::format(", CUDA {}.{}", least_cuda / 1000, least_cuda % 1000 / 10);
  return text + ", and no batch_invariant, scale_result or amax_out";
}

const VendorRule* find_vendor_rule(const ProductParams& p, const VendorQuery& query) {
  if (query.card == nullptr || is_only_ours(p)) return nullptr;
  const auto* found = std::ranges::find_if(kRules, [&](const VendorRule& rule) {
    return takes_scales(rule, p, query) && std::ranges::count(rule.families, query.card->family) > 0 &&
           query.cuda_version >= rule.least_cuda && takes_operands(rule, p) && takes_result(rule, p) &&
           (query.at_any_speed || is_worth_it(rule, p));
  });
  return found != kRules.end() ? found : nullptr;
}

void run_vendor(const sennit_fp8_vendor& vendor, const VendorRule& rule, const ProductParams& p,
                DLDevice device, void* stream) {
  const auto view = [device](const void* data, Type type, std::vector<int64_t> shape,
                             std::vector<int64_t> strides) {
    return TensorView(const_cast<void*>(data), device, dlpack_of(type), std::move(shape), std::move(strides));
  };
  const TensorView a = view(p.a, p.a_type, {p.m, p.k}, {p.a_stride, 1});
  const TensorView b = view(p.b, p.b_type, {p.k, p.n}, {1, p.b_stride});
  const TensorView bias = view(p.bias, p.bias != nullptr ? p.bias_type : p.out_type, {p.n}, {1});
  const TensorView out = view(p.out, p.out_type, {p.m, p.n}, {p.n, 1});
  const ScaleBlocks blocks = rule.recipe == SENNIT_FP8_VENDOR_MXFP8
                                 ? ScaleBlocks{p.format_a.block, p.format_b.block}
                                 : kRecipes.at(rule.recipe).blocks;
  const VendorScales of_a(p.scale_a.data, {p.scale_a.row_stride, p.scale_a.column_stride}, p.format_a,
                          blocks.a, p.m, p.k, device);
  const VendorScales of_b(p.scale_b.data, {p.scale_b.column_stride, p.scale_b.row_stride}, p.format_b,
                          blocks.b, p.n, p.k, device);
  const sennit_fp8_vendor_product product{.struct_size = sizeof product,
                                          .stream = stream,
                                          .recipe = rule.recipe,
                                          .a = a.get(),
                                          .b = b.get(),
                                          .scale_a = of_a.view.get(),
                                          .scale_b = of_b.view.get(),
                                          .block_a = of_a.sides.data(),
                                          .block_b = of_b.sides.data(),
                                          .bias = p.bias != nullptr ? bias.get() : nullptr,
                                          .out = out.get()};
  const char* why = nullptr;
  if (const sennit_status status = vendor.multiply(vendor.context, &product, &why); status != SENNIT_OK) {
    fail(status, "{}'s product failed: {}. With SENNIT_FP8_ROUTE=sennit, Sennit's own kernels serve it",
         rule.library, why != nullptr ? why : "it gave no reason");
  }
}

}  // namespace sennit::gemm
