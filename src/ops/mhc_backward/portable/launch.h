#pragma once

#include "ops/mhc_backward/launch.h"

namespace sennit::mhc::backward {

void launch_portable_sums(const pack::LoadedKernel& kernel, const StageCall& call);
void launch_factors(const pack::LoadedKernel& kernel, const StageCall& call);
void launch_portable_rows(const pack::LoadedKernel& kernel, const StageCall& call);
void launch_totals(const pack::LoadedKernel& kernel, const GpuCall<Totals>& call);

}  // namespace sennit::mhc::backward
