// A barrier in shared memory for some of a block's warps, on sm_90.
#pragma once

#include <cuda/ptx>

#include "gpu/lanes.cuh"

namespace sennit::gpu {

// For warps of different roles that pass data in shared memory. A named barrier would do, but racecheck
// loses its ordering now and then. Each phase has the same kWarps warps, so none can miss one.
template <int kWarps>
struct Handoff {
  uint64_t& word;

  // By one thread, before a __syncthreads.
  SENNIT_DEVICE void init() const { cuda::ptx::mbarrier_init(&word, kWarps * kLanes); }

  SENNIT_DEVICE uint64_t arrive() const { return cuda::ptx::mbarrier_arrive(&word); }

  SENNIT_DEVICE void wait(uint64_t phase) const {
    while (!cuda::ptx::mbarrier_try_wait(&word, phase)) {
    }
  }

  SENNIT_DEVICE void sync() const { wait(arrive()); }
};

}  // namespace sennit::gpu
