#pragma once

#include "ops/mhc_backward/launch.h"

namespace sennit::mhc::backward {

void launch_sm90_sums(const pack::LoadedKernel& kernel, const StageCall& call);
void launch_sm90_rows(const pack::LoadedKernel& kernel, const StageCall& call);

}  // namespace sennit::mhc::backward
