// The experts' launches on Hopper.
#pragma once

#include "ops/moe/catalog.h"

namespace sennit::moe::sm90 {

void launch(int most_rows, const pack::LoadedKernel& kernel, const Call& call);

}  // namespace sennit::moe::sm90
