#include "ops/mhc/launch.h"

#include <algorithm>

#include "ops/mhc/kernels.h"

namespace sennit::mhc {
namespace {

static_assert(sizeof(sm90::State) <= device::kBarrierStateBytes);

TensorMap map_tiles(device::Device& gpu, const Params& p, const void* data, int rows_a_token) {
  if (data == nullptr) return {};
  return gpu.map({.data = data,
                  .element_bytes = 2,
                  .rows = int64_t{p.tokens} * rows_a_token,
                  .columns = p.hidden,
                  .stride = p.hidden,
                  .tile_rows = sm90::kTileTokens * rows_a_token,
                  .tile_columns = sm90::kSliceWidth,
                  .swizzled = false,
                  .reads_ahead = false});
}

}  // namespace

sm90::Arguments sm90_arguments(device::Device& gpu, const Params& p, const Placement& placement,
                               const sm90::Room& room) {
  return {.residual = map_tiles(gpu, p, p.residual, sm90::kStreams),
          .x = map_tiles(gpu, p, p.x, 1),
          .call = p,
          .state = static_cast<sm90::State*>(gpu.barrier_state(placement.stream)),
          .timeout_flag = gpu.timeout_flag(),
          .timeout_ns = placement.timeout_ns,
          .plan = sm90::plan(p, room)};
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
  const auto run = [&](device::Argument arguments, int64_t blocks, bool programmatic, unsigned shared_bytes) {
    gpu.launch({.kernel = kernel.handle,
                .stream = placement.stream,
                .params = arguments,
                .blocks = static_cast<unsigned>(blocks),
                .threads = spec.threads,
                .shared_bytes = shared_bytes,
                .programmatic = programmatic});
  };
  if (spec.variant < kSm90Boundary) {
    const sm90::Arguments arguments = sm90_arguments(
        gpu, params, placement, {placement.sm_count, sm90::kMaxSharedBytes, kSm90Boundary - spec.variant});
    run(&arguments, arguments.plan.blocks, true, arguments.plan.shared_bytes);
  } else if (spec.variant == kSm90Post) {
    run(&params, std::min<int64_t>(int64_t{params.tokens} * (params.hidden / sm90::kHiddenStep), INT32_MAX),
        true, 0);
  } else {
    run(&params, ceil_div(params.tokens, spec.variant), false, spec.shared_bytes);
  }
}

}  // namespace sennit::mhc
