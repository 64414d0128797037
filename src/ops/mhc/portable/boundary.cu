// The portable mHC kernels' entry points.
#include "gpu/pdl.cuh"
#include "ops/mhc/portable/boundary.cuh"

namespace sennit::mhc::portable {

template <class F>
SENNIT_DEVICE void boundary(const Arguments& a) {
  Shared& shared = gpu::dynamic_shared<Shared>();
  prefetch_weights(a.call);
  gpu::pdl_sync_if_supported();
  Queue queue(a, shared);
  queue.advance(a);
  run_tasks<F>(a, queue, shared);
}

#define SENNIT_PORTABLE_NAMED(type, form, usual)                                  \
  extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)            \
      mhc_portable_##type##_##form(const __grid_constant__ Arguments arguments) { \
    boundary<Form<gpu::type, usual>>(gpu::in_place(arguments));                   \
  }
#define SENNIT_PORTABLE(type, form, usual) SENNIT_PORTABLE_NAMED(type, form, usual)

SENNIT_PORTABLE(SENNIT_TYPE, n4, true)
SENNIT_PORTABLE(SENNIT_TYPE, any, false)

}  // namespace sennit::mhc::portable
