#include "ops/mhc/launch.h"

#include <algorithm>

#include "ops/mhc/catalog.h"

namespace sennit::mhc {
namespace {

// The two tiers take turns on one stream, so each has its own end of the barrier state.
constexpr size_t kPortableStateOffset = device::kBarrierStateBytes - sizeof(portable::State);
static_assert(sizeof(sm90::State) <= kPortableStateOffset &&
              kPortableStateOffset % alignof(portable::State) == 0);
static_assert(offsetof(sm90::State, arrivals) == 0 &&
              device::kBarrierStateOrigin % sm90::State::kEpochLength == 0);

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

sm90::Arguments sm90_arguments(device::Device& gpu, const Params& p, const Placement& placement, void* state,
                               const sm90::Room& room) {
  return {.residual = map_tiles(gpu, p, p.residual, sm90::kStreams),
          .x = map_tiles(gpu, p, p.x, 1),
          .call = p,
          .state = static_cast<sm90::State*>(state),
          .timeout_flag = gpu.timeout_flag(),
          .timeout_ns = placement.timeout_ns,
          .plan = sm90::plan(p, room)};
}

portable::Arguments portable_arguments(device::Device& gpu, const Params& p, const Placement& placement,
                                       void* state, uint32_t inputs) {
  portable::Arguments arguments{.call = p,
                                .sums = static_cast<float*>(placement.workspace),
                                .state = nullptr,
                                .timeout_flag = nullptr,
                                .timeout_ns = placement.timeout_ns,
                                .schedule = portable::plan(p, placement.sm_count, inputs)};
  if (state == nullptr) return arguments;
  arguments.state = reinterpret_cast<portable::State*>(static_cast<std::byte*>(state) + kPortableStateOffset);
  arguments.timeout_flag = gpu.timeout_flag();
  return arguments;
}

// It depends on the shape alone, so that a new pack or tuned row never outgrows a caller's workspace.
size_t workspace_needed(DLDevice device, Type type, int64_t tokens, int64_t streams, int64_t hidden) {
  const bool gpu = device.device_type == kDLCUDA || device.device_type == kDLROCM;
  return gpu ? portable::workspace_size(type, tokens, streams, hidden) : 0;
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
  const std::shared_ptr<void> state = params.fn != nullptr ? gpu.barrier_state(placement.stream) : nullptr;
  if (spec.variant < kSm90Boundary) {
    const sm90::Arguments arguments =
        sm90_arguments(gpu, params, placement, state.get(),
                       {placement.sm_count, sm90::kMaxSharedBytes, kSm90Boundary - spec.variant});
    run(&arguments, arguments.plan.blocks, true, arguments.plan.shared_bytes);
  } else if (spec.variant == kSm90Post) {
    run(&params, std::min<int64_t>(int64_t{params.tokens} * (params.hidden / sm90::kHiddenStep), INT32_MAX),
        true, 0);
  } else {
    const portable::Arguments arguments = portable_arguments(gpu, params, placement, state.get());
    run(&arguments, arguments.schedule.blocks, true, spec.shared_bytes);
  }
}

}  // namespace sennit::mhc
