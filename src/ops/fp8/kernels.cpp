#include "ops/fp8/kernels.h"

#include <fmt/format.h>
#include <sennit/fp8.h>

#include "ops/fp8/launch.h"
#include "ops/gemm/portable/params.h"
#include "ops/gemm/sm90/plan.h"
#include "ops/quantize/portable/params.h"

namespace sennit::fp8 {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

enum CastColumn : size_t { kType, kBlock, kColumns, kRows };
enum ProductColumn : size_t { kRecipe, kN, kK, kM, kBatchInvariant };

template <int kOwn>
bool accepts_cast(const KernelSpec& kernel, const Shape& shape) {
  return shape[kType] == kOwn && (kernel.variant == kPortableCast || shape[kColumns] % cast::kRun == 0);
}

KernelSpec cast_kernel(size_t type, bool hopper) {
  constexpr std::array kAccepts{accepts_cast<0>, accepts_cast<1>, accepts_cast<2>};
  const std::string name = fmt::format("fp8_{}_cast_{}", hopper ? "sm90" : "portable", kTypeLabels.at(type));
  KernelSpec kernel{.name = name,
                    .source = "ops/quantize/portable/cast.cu",
                    .defines = {fmt::format("SENNIT_TYPE={}", kTypeLabels.at(type)), "SENNIT_NAME=" + name},
                    .threads = cast::kThreads,
                    .variant = hopper ? kSm90Cast : kPortableCast,
                    .accepts = kAccepts.at(type),
                    .suits = always,
                    .rule = hopper ? "columns in multiples of 16" : "any shape"};
  if (hopper) {
    kernel.defines.emplace_back("SENNIT_HOPPER");
    kernel.features = {"fp8_convert", "pdl"};
    kernel.targets = {"sm_90a"};
  }
  return kernel;
}

bool accepts_tuned(const KernelSpec& /*kernel*/, const Shape& shape) {
  return shape[kK] > 0 && shape[kK] % kGpuAlignment == 0;
}

// The lookup asks this of each tiling in turn, and a model repeats few shapes.
bool is_cheapest(const KernelSpec& kernel, const Shape& shape, int sm_count) {
  thread_local std::pair<Shape, int> asked;
  thread_local size_t answer = 0;
  if (const std::pair question{shape, sm_count}; question != asked) {
    answer = sm90::cheapest_tiling(
        {.m = shape[kM], .n = shape[kN], .k = shape[kK], .batch_invariant = shape[kBatchInvariant] != 0},
        sm_count);
    asked = question;
  }
  return static_cast<size_t>(kernel.variant) == answer;
}

KernelSpec sm90_product(size_t index) {
  constexpr std::array kShareLabels{"", "_pair_n", "_pair_m"};  // the side along which a pair's tiles lie
  const sm90::Tiling& tiling = sm90::kTilings.at(index).tiling;
  const auto share = static_cast<size_t>(tiling.share);
  const std::string name =
      fmt::format("fp8_sm90_{}x{}{}", tiling.tokens, tiling.weights, kShareLabels.at(share));
  return {.name = name,
          .source = "ops/gemm/sm90/gemm.cu",
          .defines = {fmt::format("SENNIT_TOKENS={}", tiling.tokens),
                      fmt::format("SENNIT_WEIGHTS={}", tiling.weights),
                      fmt::format("SENNIT_STAGES={}", tiling.stages),
                      fmt::format("SENNIT_SLOTS={}", tiling.slots), fmt::format("SENNIT_SHARE={}", share),
                      "SENNIT_NAME=" + name},
          .features = {"cp_async", "fp8_convert", "pdl", "tma", "clusters", "setmaxnreg", "wgmma"},
          .targets = {"sm_90a"},
          .threads = static_cast<unsigned>(tiling.threads()),
          .shared_bytes = static_cast<unsigned>(tiling.shared_bytes()),
          .variant = static_cast<int>(index),
          .accepts = accepts_tuned,
          .suits = is_cheapest,
          .rule = "K is a multiple of 16, and this tiling has the least estimated time"};
}

bool fills_half_the_card(const KernelSpec& /*kernel*/, const Shape& shape, int sm_count) {
  constexpr int64_t kSide = portable::kLargeSide;
  return shape[kM] > kSide / 4 && 2 * ceil_div(shape[kM], kSide) * ceil_div(shape[kN], kSide) >= sm_count;
}

// The builds of gemm.cu, the best for a target first. Each has a large tile and a small one.
void add_portable_products(std::vector<KernelSpec>& kernels) {
  const auto add = [&](std::string_view suffix, unsigned threads, KernelSpec kernel) {
    const std::string large = fmt::format("fp8_portable_128x128{}", suffix);
    const std::string small = fmt::format("fp8_portable_16x16{}", suffix);
    kernel.source = "ops/gemm/portable/gemm.cu";
    kernel.defines.insert(kernel.defines.end(), {fmt::format("SENNIT_THREADS={}", threads),
                                                 "SENNIT_LARGE=" + large, "SENNIT_SMALL=" + small});
    for (const bool is_large : {true, false}) {
      kernel.name = is_large ? large : small;
      kernel.threads = is_large ? threads : portable::kSmallThreads;
      kernel.shared_bytes = is_large ? portable::kLargeSharedBytes : 0;
      kernel.variant = is_large ? kPortableLarge : kPortableSmall;
      kernel.suits = is_large ? fills_half_the_card : always;
      kernel.rule = is_large ? "M is over 32, and there is a tile for half of the SMs" : "any shape";
      kernels.push_back(kernel);
    }
  };
  using Names = std::vector<std::string>;
  const auto needing = [](Names features, Names targets, Names defines = {}) {
    return KernelSpec{.name = {},
                      .source = {},
                      .defines = std::move(defines),
                      .features = std::move(features),
                      .targets = std::move(targets)};
  };
  const Names amd{"gfx942", "gfx950", "gfx1250", "gfx1250-strict"};  // gfx90a multiplies no FP8
  add("", 128, needing({"cp_async", "mma_fp8|mma_bf16"}, {"nvidia"}));
  add("_k128", 256, needing({"wmma", "wmma_fp8_k128"}, amd, {"SENNIT_WMMA_K128"}));
  add("_amd", 256, needing({"mfma|mfma_fp8|mfma_scaled|wmma"}, amd));
}

pack::Dimension size(const char* name, int64_t least, bool batch = false) {
  return {.name = name, .least = least, .most = SENNIT_FP8_MAX_SIZE, .batch = batch};
}

}  // namespace

pack::OpSpec describe_cast() {
  pack::OpSpec spec{
      .name = "fp8.quantize",
      .dimensions = {{.name = "dtype", .labels = {kTypeLabels.begin(), kTypeLabels.end()}},
                     {.name = "block", .labels = {"tensor", "row", "1x32", "1x128", "128x128"}},
                     size("columns", 0),
                     size("rows", 0, true)},
      .kernels = {},
      .probes = {},
      .layout_headers = {"core/host_device.h", "ops/fp8/params.h", "ops/quantize/portable/params.h"}};
  for (size_t type = 0; type < kTypeLabels.size(); ++type) {
    for (const bool hopper : {true, false}) {
      spec.kernels.push_back(cast_kernel(type, hopper));
      spec.probes.push_back({static_cast<int64_t>(type), 0, hopper ? 128 : 100, 1});
    }
  }
  return spec;
}

pack::OpSpec describe_product() {
  pack::OpSpec spec{.name = "fp8.scaled_mm",
                    .dimensions = {{.name = "recipe", .labels = {"tensor", "row", "block"}},
                                   size("n", 1),
                                   size("k", 0),
                                   size("m", 1, true)},
                    .kernels = {},
                    .probes = {},
                    .layout_headers = {"core/host_device.h", "core/tensor_map.h", "ops/fp8/params.h",
                                       "ops/gemm/portable/params.h", "ops/gemm/sm90/params.h"}};
  for (size_t index = 0; index < sm90::kTilings.size(); ++index) spec.kernels.push_back(sm90_product(index));
  add_portable_products(spec.kernels);
  for (const int64_t k : {0, 100, 4096}) {
    for (const int64_t m : {1, 4096}) spec.probes.push_back({0, 4096, k, m});
  }
  return spec;
}

}  // namespace sennit::fp8
