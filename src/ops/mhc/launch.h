// Grids and arguments for the mHC kernels.
#pragma once

#include "ops/mhc/portable/plan.h"
#include "ops/mhc/sm90/plan.h"
#include "pack/runtime/dispatch.h"

namespace sennit::mhc {

struct Placement {
  void* stream;
  int sm_count;
  void* workspace;
  // How long a wait may see no progress at all. Work that is running shows some within a second.
  uint64_t timeout_ns = 10'000'000'000;
};

size_t workspace_needed(DLDevice device, Type type, int64_t tokens, int64_t streams, int64_t hidden);

// `state` is a barrier state, or null for post.
sm90::Arguments sm90_arguments(device::Device& gpu, const Params& p, const Placement& placement, void* state,
                               const sm90::Room& room);

portable::Arguments portable_arguments(device::Device& gpu, const Params& p, const Placement& placement,
                                       void* state, uint32_t inputs = 0);

void launch(device::Device& gpu, const pack::LoadedKernel& kernel, const Params& params,
            const Placement& placement);

}  // namespace sennit::mhc
