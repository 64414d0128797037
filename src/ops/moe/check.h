// The arguments of the experts, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/moe.h>

#include "ops/moe/params.h"

namespace sennit::moe {

struct CheckedExperts {
  DLDevice device;
  ExpertsParams params;
};

// Checks x, ids and the weights alone.
size_t workspace_needed(const sennit_moe_experts_args& args);

CheckedExperts check_experts(const sennit_moe_experts_args& args);

}  // namespace sennit::moe
