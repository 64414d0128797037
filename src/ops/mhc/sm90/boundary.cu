// The Hopper boundary's entry points. Each is launched with at most as many stages as its name says.
#include "ops/mhc/sm90/boundary.cuh"

namespace sennit::mhc::sm90 {

#define SENNIT_BOUNDARY_NAMED(name, source, stages)                              \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)                      \
      mhc_sm90_##name##_s##stages(const __grid_constant__ Arguments arguments) { \
    boundary<source>(arguments);                                                 \
  }
#define SENNIT_BOUNDARY(name, source, stages) SENNIT_BOUNDARY_NAMED(name, source, stages)

SENNIT_BOUNDARY(mix, Source::kMix, SENNIT_STAGES)
SENNIT_BOUNDARY(residual, Source::kResidual, SENNIT_STAGES)
SENNIT_BOUNDARY(expand, Source::kExpand, SENNIT_STAGES)

}  // namespace sennit::mhc::sm90
