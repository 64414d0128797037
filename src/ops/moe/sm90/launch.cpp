#include "ops/moe/sm90/launch.h"

#include <algorithm>

#include "ops/grouped/sm90/launch.h"
#include "ops/moe/sm90/params.h"

namespace sennit::moe::sm90 {
namespace {

// With more, the results fill L2, and it drops weights that were read ahead before they are used.
constexpr int kMostTokensStreamed = 128;
constexpr int kMostWavesOfRest = 4;

// The sort writes x in the orders that the weights ask for.
ExpertsParams with_needed_copies(ExpertsParams p) {
  const bool has_fp8 = !p.routed.gate_up.is_mxfp4() || (p.has_shared != 0 && !p.shared.gate_up.is_mxfp4());
  if (!has_fp8) p.cast_x.q = nullptr;
  return p;
}

grouped::sm90::Layer layer_of(device::Device& gpu, const ProductCall& call, const Weights& weights,
                              int groups) {
  const ExpertsParams& p = call.params;
  if (call.layer == Layers::kDown)
    return grouped::sm90::plain_layer(gpu, p.h, weights.down, {groups, p.hidden, weights.width});
  Operand x = p.x;
  if (weights.gate_up.is_mxfp4()) {
    x.data = p.interleaved_x;
    x.line_stride = p.interleaved_bytes();
  }
  return grouped::sm90::gated_layer(gpu, x, weights.gate_up, {groups, 2 * weights.width, p.hidden});
}

// How many more routed tiles would fit in the time of a shared one, while the weights are streamed. Its bytes
// decide, and with scales for each 32 of K its rows too.
uint32_t waves_of_rest(const ProductCall& call, int most_rows) {
  const ExpertsParams& p = call.params;
  if (p.has_shared == 0 || p.tokens > kMostTokensStreamed) return 0;
  const auto cost = [&](const Weights& weights, int rows) {
    const bool is_down = call.layer == Layers::kDown;
    const Operand& operand = is_down ? weights.down : weights.gate_up;
    const bool is_fine = operand.format.block.depth_log2 == gemm::k1x32.depth_log2;
    const int weight = operand.is_mxfp4() ? 1 : is_fine ? std::clamp(ceil_div(rows, 16) + 1, 2, 5) : 2;
    return weight * (is_down ? weights.width : p.hidden);
  };
  return std::clamp(cost(p.shared, std::min(p.tokens, most_rows)) / std::max(cost(p.routed, 1), 1) - 1, 0,
                    kMostWavesOfRest);
}

Arguments arguments(device::Device& gpu, int blocks, int most_rows, const ProductCall& call) {
  const ExpertsParams& p = call.params;
  const bool is_down = call.layer == Layers::kDown;
  return {.product = {.layers = {layer_of(gpu, call, p.routed, p.experts),
                                 layer_of(gpu, call, p.shared, p.has_shared)},
                      .groups = p.experts,
                      .blocks = Divisor::of(blocks),
                      .early_stages = is_down ? 4U : 2U,  // more would hold up the sort
                      .streams_weights = p.tokens <= kMostTokensStreamed ? 1 : 0,
                      .waves_of_rest = waves_of_rest(call, most_rows),
                      .split_rows = p.batch_invariant != 0 ? 0 : p.split_rows(),
                      .partials = p.partials,
                      .tickets = p.tickets + (is_down ? kTickets / 2 : 0)},
          .call = call,
          .token_slots = Divisor::of(p.token_slots())};
}

}  // namespace

void launch(int most_rows, const pack::LoadedKernel& kernel, const Call& call) {
  const ExpertsParams p = with_needed_copies(call.params);
  const Arguments gate_up = arguments(call.gpu, call.sm_count, most_rows, {p, Layers::kGateUp});
  const Arguments down = arguments(call.gpu, call.sm_count, most_rows, {p, Layers::kDown});
  const TokensCall tokens{call.gpu, call.stream, call.sm_count, p};
  call.sort.launch(tokens);
  for (const Arguments* each : {&gate_up, &down})
    call.gpu.launch(launch_of(kernel, call.stream, each, call.sm_count, /*pdl=*/true));
  if (p.has_sum_launch()) call.sum.launch(tokens);
}

}  // namespace sennit::moe::sm90
