// The kernel of a router's product, as the pack layer sees it.
#pragma once

#include "ops/catalog.h"
#include "ops/logits/params.h"

namespace sennit::logits {

extern const CatalogOp<GpuCall<LogitsParams>> kOp;

}  // namespace sennit::logits
