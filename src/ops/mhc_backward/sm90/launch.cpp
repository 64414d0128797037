#include "ops/mhc_backward/sm90/launch.h"

namespace sennit::mhc::backward {
namespace {

// A block for each slice of each group.
void launch_by_slice(const pack::LoadedKernel& kernel, const StageCall& call) {
  Arguments& a = call.progress.arguments;
  a.slices = call.progress.sm90_slices;
  call.launch(kernel, int64_t{a.slices} * a.groups);
}

}  // namespace

void launch_sm90_sums(const pack::LoadedKernel& kernel, const StageCall& call) {
  call.progress.arguments.whole_sums = 1;
  launch_by_slice(kernel, call);
}

void launch_sm90_rows(const pack::LoadedKernel& kernel, const StageCall& call) {
  call.progress.mixes_in_parts = true;
  launch_by_slice(kernel, call);
}

}  // namespace sennit::mhc::backward
