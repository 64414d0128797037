// Programmatic dependent launch (PDL), on sm_90 and later. A kernel may start while the previous one drains,
// and until that has finished it may only prefetch.
#pragma once

#include "gpu/dialect.cuh"

namespace sennit::gpu {

#ifndef SENNIT_AMD

SENNIT_DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next kernel is scheduled once some thread of every block has called this.
SENNIT_DEVICE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

SENNIT_DEVICE void pdl_sync() {
  pdl_wait();
  pdl_trigger();
}

#endif

// For a portable kernel that is launched with PDL wherever the GPU has it.
SENNIT_DEVICE void pdl_sync_if_supported() {
#if __CUDA_ARCH__ >= 900
  pdl_sync();
#endif
}

}  // namespace sennit::gpu
