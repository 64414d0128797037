#include "ops/logits/catalog.h"

#include <sennit/moe.h>

#include <algorithm>

namespace sennit::logits {
namespace {

using Call = GpuCall<LogitsParams>;

// A block takes as long as its SM needs to load its lines. So tiles shrink for as long as each keeps an SM.
void launch(const pack::LoadedKernel& kernel, const Call& call) {
  const LogitsParams& p = call.params;
  Arguments a{p, std::min(p.tokens, kMostLines), std::min(p.experts, kMostLines), 0, 0};
  const auto blocks = [&] {
    return int64_t{ceil_div(p.tokens, a.tile_tokens)} * ceil_div(p.experts, a.tile_experts);
  };
  while (2 * blocks() <= call.sm_count && a.tile_tokens * a.tile_experts > 1) {
    int32_t& longer = a.tile_tokens >= a.tile_experts ? a.tile_tokens : a.tile_experts;
    longer = ceil_div(longer, 2);
  }
  a.tiles_across = ceil_div(p.experts, a.tile_experts);
  while (std::max(a.tile_tokens, a.tile_experts) << (a.fold + 1) <= kMostLines) ++a.fold;
  call.gpu.launch(launch_of(kernel, call.stream, &a, blocks(), /*pdl=*/true));
}

Description<Call> describe() {
  Description<Call> op{{.name = "moe.logits",
                        .dimensions = {{.name = "experts", .most = kMostExperts},
                                       {.name = "hidden", .most = kMostHidden},
                                       {.name = "tokens", .most = SENNIT_MOE_MAX_TOKENS, .batch = true}},
                        .probes = {{256, 4096, 1}},
                        .layout_headers = {"core/host_device.h", "ops/logits/params.h"}}};
  op.add({.name = "moe_portable_logits",
          .source = "ops/logits/portable/logits.cu",
          .features = {"mma_bf16|mfma|wmma"},
          .threads = kThreads,
          .suits = pack::always,
          .rule = "any shape"},
         launch);
  return op;
}

}  // namespace

const CatalogOp<Call> kOp(describe);

}  // namespace sennit::logits
