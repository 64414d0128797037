#include "ops/mhc/launch.h"

#include <algorithm>

#include "ops/mhc/kernels.h"
#include "ops/mhc/sm90_params.h"

namespace sennit::mhc {
namespace {

static_assert(sizeof(sm90::State) <= device::kBarrierStateBytes);

// New residual that may wait in L2 for its collapse.
constexpr int kBytesInFlight = 17 << 20;

}  // namespace

sm90::Arguments sm90_arguments(device::Device& gpu, const Params& p, const Placement& placement) {
  const int slices = p.hidden / sm90::kSliceWidth;
  const int tiles = ceil_div(p.tokens, sm90::kTileTokens);
  const int groups = std::clamp(std::min(placement.sm_count, sm90::kMaxStrands) / slices, 1, tiles);
  const int tokens_in_flight = kBytesInFlight / (sm90::kStreams * p.hidden * 2);
  return {
      .call = p,
      .sums = static_cast<sm90::Sums*>(placement.workspace),
      .state = static_cast<sm90::State*>(gpu.barrier_state(placement.stream)),
      .timeout_flag = gpu.timeout_flag(),
      .timeout_ns = placement.timeout_ns,
      .slices = slices,
      .groups = groups,
      // Each balancer has already drawn a token that is not collapsed.
      .lead = std::max(tokens_in_flight - sm90::kBalancers * placement.sm_count, groups * sm90::kTileTokens)};
}

int sm90_blocks(const sm90::Arguments& arguments, int sm_count) {
  return std::min(sm_count, arguments.groups * arguments.slices + arguments.call.tokens);
}

size_t sm90_workspace_size(int64_t tokens, int64_t hidden) {
  return static_cast<size_t>(ceil_div<int64_t>(tokens, sm90::kTileTokens) * (hidden / sm90::kSliceWidth)) *
         sizeof(sm90::Sums);
}

// It depends on the shape alone, so that a new pack or tuned row never outgrows a caller's workspace.
size_t workspace_needed(DLDevice device, Type type, int64_t tokens, int64_t streams, int64_t hidden) {
  if (device.device_type != kDLCUDA || !is_tuned_shape(shape_of(type, streams, hidden, tokens))) return 0;
  return sm90_workspace_size(tokens, hidden);
}

void launch(device::Device& gpu, const pack::LoadedKernel& kernel, const Params& params,
            const Placement& placement) {
  const pack::KernelSpec& spec = *kernel.spec;
  const auto run = [&](device::Argument arguments, int64_t blocks, bool programmatic) {
    gpu.launch({.kernel = kernel.handle,
                .stream = placement.stream,
                .params = arguments,
                .blocks = static_cast<unsigned>(blocks),
                .threads = spec.threads,
                .shared_bytes = spec.shared_bytes,
                .programmatic = programmatic});
  };
  if (spec.variant == kSm90Boundary) {
    const sm90::Arguments arguments = sm90_arguments(gpu, params, placement);
    run(&arguments, sm90_blocks(arguments, placement.sm_count), true);
  } else if (spec.variant == kSm90Post) {
    run(&params, std::min<int64_t>(int64_t{params.tokens} * (params.hidden / sm90::kHiddenStep), INT32_MAX),
        true);
  } else {
    run(&params, ceil_div(params.tokens, spec.variant), false);
  }
}

}  // namespace sennit::mhc
