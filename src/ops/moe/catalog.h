// The experts' kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/moe/params.h"

namespace sennit::moe {

using TokensCall = GpuCall<ExpertsParams>;

// The products' kernel decides what comes before and after it, so it launches those too.
struct Call : TokensCall {
  Chosen<TokensCall> sort;
  Chosen<TokensCall> sum;
};

extern const CatalogOp<TokensCall> kSortOp;
extern const CatalogOp<TokensCall> kSumOp;
extern const CatalogOp<Call> kProductsOp;

pack::Shape shape_of(const ExpertsParams& p);

}  // namespace sennit::moe
