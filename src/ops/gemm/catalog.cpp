#include "ops/gemm/catalog.h"

#include <fmt/format.h>
#include <sennit/fp8.h>

#include <cmath>

#include "ops/common/fp8.h"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/params.h"
#include "ops/gemm/sm90/large/launch.h"
#include "ops/gemm/sm90/swapped/launch.h"

namespace sennit::gemm {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

// The recipe dimension tells the block recipe's grains apart.
Grain grain_of(const Shape& shape) {
  return static_cast<Grain>(std::max<int64_t>(shape[kRecipe] - static_cast<int64_t>(Recipe::kBlock), 0));
}

bool accepts_plain(const Shape& shape) { return grain_of(shape) == Grain::k128 && shape[kMoreBatches] == 0; }

bool serves(const auto& tiling, Grain grain) {
  if (tiling.column_scales) return grain == (tiling.groups == 1 ? Grain::kColumn128 : Grain::kColumn32);
  return grain == (tiling.groups == 1 ? Grain::k128 : Grain::k32);
}

bool accepts_tuned(const auto& tiling, const Shape& shape) {
  return serves(tiling, grain_of(shape)) && shape[kK] > 0 && shape[kK] % fp8::kGpuAlignment == 0 &&
         (shape[kFlags] & kOnlyPortable) == 0;
}

// Of the tilings that accept the shape. The lookup asks this for each in turn, and a model repeats few
// shapes.
const void* cheapest_tiling(const Shape& shape, int sm_count) {
  thread_local std::pair<Shape, int> asked;
  thread_local const void* answer = nullptr;
  if (std::pair{shape, sm_count} == asked) return answer;
  const int64_t batches = shape[kMoreBatches] + 1;
  const sm90::Problem problem{shape[kM], shape[kN] / batches, shape[kK], (shape[kFlags] & kInvariant) != 0,
                              batches};
  double least = HUGE_VAL;
  const auto consider = [&](const auto& tilings) {
    for (const auto& rated : tilings) {
      if (!accepts_tuned(rated.tiling, shape)) continue;
      if (const double time = sm90::plan(rated.cover(), rated.rating, problem, sm_count).estimate_ns;
          time < least) {
        least = time;
        answer = &rated;
      }
    }
  };
  consider(sm90::swapped::kTilings);
  consider(sm90::large::kTilings);
  asked = {shape, sm_count};
  return answer;
}

template <class RatedTiling>
KernelSpec sm90_kernel(const RatedTiling& rated, std::string_view tile, const char* source,
                       std::vector<std::string> defines) {
  const auto& tiling = rated.tiling;
  const std::string name = fmt::format("fp8_sm90_{}{}{}", tile, tiling.column_scales ? "_columns" : "",
                                       tiling.groups > 1 ? "_k32" : "");
  defines.insert(
      defines.end(),
      {fmt::format("SENNIT_TOKENS={}", tiling.tokens), fmt::format("SENNIT_GROUPS={}", tiling.groups),
       fmt::format("SENNIT_STAGES={}", tiling.stages),
       fmt::format("SENNIT_COLUMN_SCALES={}", tiling.column_scales), "SENNIT_NAME=" + name});
  return {.name = name,
          .source = source,
          .defines = std::move(defines),
          .features = {"fp8_convert", "pdl", "tma", "clusters", "setmaxnreg", "wgmma"},
          .targets = {"sm_90a"},
          .threads = static_cast<unsigned>(tiling.threads()),
          .shared_bytes = static_cast<unsigned>(tiling.shared_bytes()),
          .accepts = [&tiling](const Shape& shape) { return accepts_tuned(tiling, shape); },
          .suits = [&rated](const Shape& shape,
                            int sm_count) { return cheapest_tiling(shape, sm_count) == &rated; },
          .rule = "K is a multiple of 16, and this tiling has the least estimated time"};
}

void add_sm90_kernels(Description<Call>& op) {
  for (const auto& rated : sm90::swapped::kTilings) {
    const sm90::swapped::Tiling& tiling = rated.tiling;
    op.add(sm90_kernel(rated, fmt::format("{}x{}", tiling.tokens, sm90::swapped::kWeights),
                       "ops/gemm/sm90/swapped/gemm.cu",
                       {fmt::format("SENNIT_SCALE_WARPS={}", tiling.scale_warps)}),
           std::bind_front(sm90::swapped::launch, rated));
  }
  for (const auto& rated : sm90::large::kTilings) {
    constexpr std::array kShareLabels{"", "_pair_n", "_pair_m"};  // the side along which a pair's tiles lie
    const sm90::large::Tiling& tiling = rated.tiling;
    const auto share = static_cast<size_t>(tiling.share);
    KernelSpec kernel = sm90_kernel(
        rated, fmt::format("{}x{}{}", tiling.tokens, tiling.weights, kShareLabels.at(share)),
        "ops/gemm/sm90/large/gemm.cu",
        {fmt::format("SENNIT_WEIGHTS={}", tiling.weights), fmt::format("SENNIT_SHARE={}", share)});
    kernel.features.emplace_back("cp_async");
    op.add(std::move(kernel), std::bind_front(sm90::large::launch, rated));
  }
}

bool fills_half_the_card(const Shape& shape, int sm_count) {
  constexpr int64_t kSide = portable::kLargeSide;
  return shape[kM] > kSide / 4 && 2 * ceil_div(shape[kM], kSide) * ceil_div(shape[kN], kSide) >= sm_count;
}

// One build of a portable source, which has a large tile and a small one.
void add_tiles(Description<Call>& op, std::string_view prefix, std::string_view suffix, unsigned threads,
               KernelSpec kernel) {
  const std::string large = fmt::format("{}_128x128{}", prefix, suffix);
  const std::string small = fmt::format("{}_16x16{}", prefix, suffix);
  kernel.defines.insert(kernel.defines.end(), {fmt::format("SENNIT_THREADS={}", threads),
                                               "SENNIT_LARGE=" + large, "SENNIT_SMALL=" + small});
  for (const bool is_large : {true, false}) {
    kernel.name = is_large ? large : small;
    kernel.threads = is_large ? threads : portable::kSmallThreads;
    kernel.shared_bytes = is_large ? portable::kLargeSharedBytes : 0;
    kernel.suits = is_large ? fills_half_the_card : always;
    kernel.rule = is_large ? "M is over 32, and there is a tile for half of the SMs" : "any shape";
    op.add(kernel, std::bind_front(portable::launch, is_large ? portable::kLargeSide : portable::kSmallSide));
  }
}

// The best for a target comes first. The general kernels come last, and so get what no other accepts.
void add_portable_kernels(Description<Call>& op) {
  const KernelSpec nvidia{
      .name = {}, .source = {}, .features = {"cp_async", "mma_fp8|mma_bf16"}, .targets = {"nvidia"}};
  const KernelSpec amd{.name = {},
                       .source = {},
                       .features = {"mfma|mfma_fp8|mfma_scaled|wmma"},
                       .targets = {"gfx942", "gfx950", "gfx1250", "gfx1250-strict"}};  // gfx90a has no FP8
  KernelSpec k128 = amd;
  k128.defines = {"SENNIT_WMMA_K128"};
  k128.features = {"wmma", "wmma_fp8_k128"};

  const auto add_plain = [&](std::string_view suffix, unsigned threads, KernelSpec kernel) {
    kernel.source = "ops/gemm/portable/gemm.cu";
    kernel.accepts = accepts_plain;
    add_tiles(op, "fp8_portable", suffix, threads, std::move(kernel));
  };
  const auto add_general = [&](std::string_view suffix, KernelSpec kernel) {
    kernel.source = "ops/gemm/portable/general.cu";
    add_tiles(op, "fp8_general", suffix, 256, std::move(kernel));
  };
  add_plain("", 128, nvidia);
  add_plain("_k128", 256, k128);
  add_plain("_amd", 256, amd);
  add_general("", nvidia);
  add_general("_amd", amd);
}

Description<Call> describe() {
  Description<Call> op{
      {.name = kOpName,
       .dimensions = {{.name = "recipe", .labels = {"tensor", "row", "block", "32x32", "1x32", "1x128"}},
                      {.name = "n", .most = SENNIT_FP8_MAX_SIZE},
                      {.name = "k", .least = 0, .most = SENNIT_FP8_MAX_SIZE},
                      {.name = "m", .most = SENNIT_FP8_MAX_SIZE, .batch = true}},
       .layout_headers = {"core/divisor.h", "core/host_device.h", "core/strided.h", "core/tensor_map.h",
                          "ops/gemm/params.h", "ops/gemm/scales.h", "ops/gemm/portable/params.h",
                          "ops/gemm/sm90/params.h", "ops/gemm/sm90/large/params.h",
                          "ops/gemm/sm90/swapped/params.h", "ops/gemm/sm90/tile_order.h"}}};
  add_sm90_kernels(op);
  add_portable_kernels(op);
  for (const int64_t k : {0, 100, 4096}) {
    for (const int64_t m : {1, 4096}) op.spec.probes.push_back({0, 4096, k, m});
  }
  for (const int64_t recipe : {3, 4, 5}) op.spec.probes.push_back({recipe, 4096, 4096, 1});
  return op;
}

}  // namespace

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::gemm
