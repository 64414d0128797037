// The arguments of a router's product, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/moe.h>

#include "ops/logits/params.h"

namespace sennit::logits {

struct CheckedLogits {
  DLDevice device;
  LogitsParams params;
};

CheckedLogits check_logits(const sennit_moe_logits_args& args);

}  // namespace sennit::logits
