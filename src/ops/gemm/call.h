// What a GEMM kernel's launch function is given.
#pragma once

#include "ops/catalog.h"
#include "ops/gemm/params.h"
#include "ops/quantize/params.h"

namespace sennit::gemm {

// The cast that will make a and scale_a, unless the GEMM's kernel reads its x instead.
struct PendingCast {
  const quantize::QuantizeParams& params;
  Chosen<GpuCall<quantize::QuantizeParams>> kernel;
};

struct Call : GpuCall<ProductParams> {
  const PendingCast* cast = nullptr;

  void cast_first() const {
    if (cast != nullptr) cast->kernel.launch({gpu, stream, sm_count, cast->params});
  }
};

}  // namespace sennit::gemm
