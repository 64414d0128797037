#include "ops/mhc_backward/sm90/launch.h"

#include <algorithm>

#include "ops/mhc/sm90/room.h"
#include "ops/mhc_backward/sm90/params.h"

namespace sennit::mhc::backward {
namespace {

// A block for each slice of each group.
template <class Shared>
void launch_by_slice(const pack::LoadedKernel& kernel, const StageCall& call, Arguments a) {
  const bool fits = static_cast<int>(sizeof(Shared)) <= sm90::room_on(call.gpu, call.sm_count).shared_bytes;
  a.stages = fits ? Shared::kStages : 1;
  device::Launch launch = launch_of(kernel, call.stream, &a, int64_t{a.slices} * a.groups, /*pdl=*/false);
  launch.shared_bytes = fits ? sizeof(Shared) : kBytesWithOneStage<Shared>;
  call.gpu.launch(launch);
}

// The fewest that need no more steps than `most` do. Each group loads fn, and stores a part of its gradient.
int fewest_groups(int runs, int most) { return ceil_div(runs, ceil_div(runs, most)); }

// No sum of this launch spans tokens, so it may have one wave of blocks where that ends sooner.
void launch_sm90_sums(const pack::LoadedKernel& kernel, const StageCall& call) {
  constexpr int kStartSteps = 3;  // that a block takes to start
  call.progress.arguments.whole_sums = 1;
  call.progress.arguments.slices = call.progress.sm90_slices;
  Arguments a = call.progress.arguments;
  const int runs = ceil_div(a.gradients.call.tokens, SumsShared::kTiles * kTileTokens);
  const auto steps = [&](int groups) {
    return int64_t{ceil_div(a.slices * groups, call.sm_count)} * (kStartSteps + ceil_div(runs, groups));
  };
  const int one_wave = std::max(call.sm_count / a.slices, 1);
  a.groups = fewest_groups(runs, steps(one_wave) < steps(a.groups) ? one_wave : a.groups);
  launch_by_slice<SumsShared>(kernel, call, a);
}

void launch_sm90_rows(const pack::LoadedKernel& kernel, const StageCall& call) {
  Arguments& a = call.progress.arguments;
  call.progress.mixes_in_parts = true;
  a.slices = call.progress.sm90_slices;
  a.groups = a.norm_groups = fewest_groups(ceil_div(a.gradients.call.tokens, kTileTokens), a.groups);
  launch_by_slice<RowsShared>(kernel, call, a);
}

void add_sm90(Description<StageCall>& op, const char* name, const LaunchFunction<StageCall>& launch) {
  for (const Type type : sm90::kTypes)
    op.add(sm90::tuned_kernel(name, "ops/mhc_backward/sm90/backward.cu", type, kThreads), launch);
}

}  // namespace

void add_sm90_sums(Description<StageCall>& op) { add_sm90(op, "mhc_backward_sm90_sums", launch_sm90_sums); }

void add_sm90_rows(Description<StageCall>& op) { add_sm90(op, "mhc_backward_sm90_rows", launch_sm90_rows); }

int64_t sm90_slices_of(Type type, int64_t streams, int64_t hidden) {
  return sm90::takes(type, streams, hidden) ? ceil_div<int64_t>(hidden, kSliceWidth) : 0;
}

}  // namespace sennit::mhc::backward
