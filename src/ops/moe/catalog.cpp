#include "ops/moe/catalog.h"

#include <fmt/format.h>
#include <sennit/moe.h>

#include <algorithm>
#include <functional>

#include "ops/grouped/catalog.h"
#include "ops/grouped/portable/launch.h"
#include "ops/grouped/sm90/launch.h"
#include "ops/moe/portable/params.h"
#include "ops/moe/sm90/launch.h"

namespace sennit::moe {
namespace {

static_assert(SENNIT_MOE_MAX_EXPERTS == grouped::sm90::kMostGroups);

enum Column : size_t { kExperts, kFormat = 3, kTokens };

// The host does not know how many of the ids are this rank's. In today's models an expert gets 2% to 3% of
// the tokens, so up to here its rows fit a narrow tile.
constexpr int kMostNarrowTokens = 2048;

// The decode kernel reads and widens an expert's weights again for each 16 of its rows, and a shared expert
// has one for each token. That costs more than the kernel gains, unless there are many other experts.
bool suits_decode(const pack::Shape& shape, int) {
  return shape[kTokens] <= std::clamp<int64_t>(shape[kExperts] / 4, grouped::sm90::kUnit, 64);
}

pack::OpSpec spec_of(const char* name) {
  pack::OpSpec op{.name = name,
                  .dimensions = {{.name = "experts", .least = 0, .most = SENNIT_MOE_MAX_EXPERTS},
                                 {.name = "hidden"},
                                 {.name = "width"},
                                 {.name = "format", .labels = {"fp8", "mxfp4"}},
                                 {.name = "tokens", .most = SENNIT_MOE_MAX_TOKENS, .batch = true}},
                  .probes = {{32, 4096, 2048, 0, 100},
                             {32, 4096, 2048, 0, 8192},
                             {32, 4096, 2048, 1, 8192},
                             {32, 4096, 2048, 0, 1}},
                  .layout_headers = grouped::layout_headers()};
  op.layout_headers.insert(op.layout_headers.end(),
                           {"core/strided.h", "ops/common/ids.h", "ops/quantize/params.h", "ops/moe/params.h",
                            "ops/moe/portable/params.h", "ops/moe/sm90/params.h"});
  return op;
}

Description<TokensCall> describe_tokens(const char* name, const char* kernel_name, const char* source,
                                        int64_t (*blocks)(const ExpertsParams&)) {
  static_assert(portable::kThreads == grouped::portable::kThreads);
  Description<TokensCall> op{spec_of(name)};
  op.add(grouped::portable::product_kernel(kernel_name, source),
         [blocks](const pack::LoadedKernel& kernel, const TokensCall& call) {
           call.gpu.launch(launch_of(kernel, call.stream, &call.params, blocks(call.params),
                                     /*pdl=*/true));
         });
  return op;
}

Description<TokensCall> describe_sort() {
  return describe_tokens("moe.sort", "moe_portable_sort", "ops/moe/portable/sort.cu", portable::sort_blocks);
}

Description<TokensCall> describe_sum() {
  return describe_tokens("moe.sum", "moe_portable_sum", "ops/moe/portable/sum.cu",
                         [](const ExpertsParams& p) -> int64_t { return p.tokens; });
}

void launch_portable(const pack::LoadedKernel& kernel, const Call& call) {
  namespace tile = grouped::portable;
  ExpertsParams p = call.params;
  p.interleaved_x = nullptr;
  const TokensCall tokens{call.gpu, call.stream, call.sm_count, p};
  call.sort.launch(tokens);
  const auto multiply = [&](Layers layer, int64_t tiles_across) {
    const ProductCall product{p, layer};
    if (const int64_t blocks = tile::blocks_for(p.slots(), p.groups(), tiles_across, call.sm_count);
        blocks > 0)
      call.gpu.launch(launch_of(kernel, call.stream, &product, blocks, /*pdl=*/false));
  };
  multiply(Layers::kGateUp, ceil_div<int64_t>(p.cast_h.columns, tile::kHalf));
  multiply(Layers::kDown, ceil_div(p.hidden, tile::kColumns));
  if (p.has_sum_launch()) call.sum.launch(tokens);
}

Description<Call> describe_products() {
  Description<Call> op{spec_of("moe.experts")};
  using grouped::sm90::kNarrowRows, grouped::sm90::kUnit, grouped::sm90::kWideRows;
  const auto on_hopper = [](const std::string& name, int most_rows) {
    return grouped::sm90::product_kernel(name, "ops/moe/sm90/experts.cu", most_rows);
  };
  pack::KernelSpec wide = on_hopper("moe_sm90_wide", kWideRows);
  wide.accepts = [accepts = wide.accepts](const pack::Shape& shape) {
    return shape[kFormat] == 0 && accepts(shape);
  };
  wide.suits = [](const pack::Shape& shape, int) { return shape[kTokens] > kMostNarrowTokens; };
  wide.rule = fmt::format("FP8 alone, and over {} tokens", kMostNarrowTokens);
  op.add(std::move(wide), std::bind_front(sm90::launch, kWideRows));
  pack::KernelSpec decode = on_hopper("moe_sm90_decode", kUnit);
  decode.suits = suits_decode;
  decode.rule = "up to 16 tokens, or up to 64 if there are 4 experts for each";
  op.add(std::move(decode), std::bind_front(sm90::launch, kUnit));
  op.add(on_hopper("moe_sm90_narrow", kNarrowRows), std::bind_front(sm90::launch, kNarrowRows));
  op.add(grouped::portable::product_kernel("moe_portable_product", "ops/moe/portable/experts.cu"),
         launch_portable);
  return op;
}

}  // namespace

pack::Shape shape_of(const ExpertsParams& p) {
  const std::array operands{p.x, p.h, p.routed.gate_up, p.routed.down, p.shared.gate_up, p.shared.down};
  const bool has_mxfp4 = std::ranges::any_of(operands, &Operand::is_mxfp4);
  return {p.experts,      p.hidden,
          p.routed.width, has_mxfp4 ? 1 : 0,
          p.tokens,       std::ranges::all_of(operands, grouped::sm90::has_narrow_strides) ? 0 : 1};
}

const CatalogOp<TokensCall> kSortOp(describe_sort);
const CatalogOp<TokensCall> kSumOp(describe_sum);
const CatalogOp<Call> kProductsOp(describe_products);

}  // namespace sennit::moe
