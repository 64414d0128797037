// The tuned boundary's entry points. Its stages are a launch argument, so the kernels that the catalog
// names _s2 and _s4 are these too.
#include "ops/mhc/sm90/boundary.cuh"

namespace sennit::mhc::sm90 {

#define SENNIT_BOUNDARY(name, ...)                                      \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)             \
      SENNIT_TYPED(name)(const __grid_constant__ Arguments arguments) { \
    boundary<__VA_ARGS__>(arguments);                                   \
  }

SENNIT_BOUNDARY(mhc_sm90_mix_s3, Source::kMix)
SENNIT_BOUNDARY(mhc_sm90_residual_s3, Source::kResidual)
SENNIT_BOUNDARY(mhc_sm90_expand_s3, Source::kExpand)
#if __CUDA_ARCH__ < 1200  // sm_120 has no room for these
SENNIT_BOUNDARY(mhc_sm90_mix_solo, Source::kMix, /*kSolo=*/true)
SENNIT_BOUNDARY(mhc_sm90_residual_solo, Source::kResidual, /*kSolo=*/true)
SENNIT_BOUNDARY(mhc_sm90_expand_solo, Source::kExpand, /*kSolo=*/true)
#endif

}  // namespace sennit::mhc::sm90
