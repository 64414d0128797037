#include "ops/gemm/catalog.h"

#include <fmt/format.h>
#include <sennit/fp8.h>

#include "ops/common/fp8.h"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/params.h"
#include "ops/gemm/sm90/launch.h"
#include "ops/gemm/sm90/plan.h"

namespace sennit::gemm {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

using Call = GpuCall<GeneralParams>;

enum Column : size_t { kRecipe, kN, kK, kM, kBatchInvariant, kGeneral };

bool accepts_plain(const Shape& shape) { return shape[kGeneral] == 0; }

bool accepts_tuned(const Shape& shape) {
  return accepts_plain(shape) && shape[kK] > 0 && shape[kK] % fp8::kGpuAlignment == 0;
}

// The lookup asks this of each tiling in turn, and a model repeats few shapes.
bool is_cheapest(size_t tiling, const Shape& shape, int sm_count) {
  thread_local std::pair<Shape, int> asked;
  thread_local size_t answer = 0;
  if (const std::pair question{shape, sm_count}; question != asked) {
    answer = sm90::cheapest_tiling(
        {.m = shape[kM], .n = shape[kN], .k = shape[kK], .batch_invariant = shape[kBatchInvariant] != 0},
        sm_count);
    asked = question;
  }
  return tiling == answer;
}

KernelSpec sm90_kernel(size_t index) {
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
          .accepts = accepts_tuned,
          .suits = std::bind_front(is_cheapest, index),
          .rule = "K is a multiple of 16, and this tiling has the least estimated time"};
}

bool fills_half_the_card(const Shape& shape, int sm_count) {
  constexpr int64_t kSide = portable::kLargeSide;
  return shape[kM] > kSide / 4 && 2 * ceil_div(shape[kM], kSide) * ceil_div(shape[kN], kSide) >= sm_count;
}

// One build of a portable source, which has a large tile and a small one.
void add_tiles(Description<Call>& op, std::string_view prefix, std::string_view suffix, unsigned threads,
               KernelSpec kernel, decltype(portable::launch)* launch) {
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
    op.add(kernel, std::bind_front(launch, is_large ? portable::kLargeSide : portable::kSmallSide));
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
    add_tiles(op, "fp8_portable", suffix, threads, std::move(kernel), portable::launch);
  };
  const auto add_general = [&](std::string_view suffix, KernelSpec kernel) {
    kernel.source = "ops/gemm/portable/general.cu";
    add_tiles(op, "fp8_general", suffix, 256, std::move(kernel), portable::launch_general);
  };
  add_plain("", 128, nvidia);
  add_plain("_k128", 256, k128);
  add_plain("_amd", 256, amd);
  add_general("", nvidia);
  add_general("_amd", amd);
}

Description<Call> describe() {
  Description<Call> op{
      {.name = "fp8.scaled_mm",
       .dimensions = {{.name = "recipe", .labels = {"tensor", "row", "block"}},
                      {.name = "n", .most = SENNIT_FP8_MAX_SIZE},
                      {.name = "k", .least = 0, .most = SENNIT_FP8_MAX_SIZE},
                      {.name = "m", .most = SENNIT_FP8_MAX_SIZE, .batch = true}},
       .layout_headers = {"core/host_device.h", "core/strided.h", "core/tensor_map.h", "ops/gemm/params.h",
                          "ops/gemm/scales.h", "ops/gemm/portable/params.h", "ops/gemm/sm90/params.h"}}};
  for (size_t index = 0; index < sm90::kTilings.size(); ++index)
    op.add(sm90_kernel(index), std::bind_front(sm90::launch, sm90::kTilings.at(index).tiling));
  add_portable_kernels(op);
  for (const int64_t k : {0, 100, 4096}) {
    for (const int64_t m : {1, 4096}) op.spec.probes.push_back({0, 4096, k, m});
  }
  op.spec.probes.push_back({0, 4096, 4096, 1, 0, /*kGeneral=*/1});
  return op;
}

}  // namespace

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::gemm
