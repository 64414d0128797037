// The collectives' kernels, as the pack layer sees them.
#pragma once

#include "ops/comm/launch.h"

namespace sennit::comm {

extern const CatalogOp<ExchangeCall> kAllReduceOp;
extern const CatalogOp<ExchangeCall> kAllGatherOp;
extern const CatalogOp<ExchangeCall> kReduceScatterOp;
extern const CatalogOp<ExchangeCall> kAgreeOp;
extern const CatalogOp<GpuCall<SkipParams>> kSkipOp;
extern const CatalogOp<GpuCall<SpoilParams>> kSpoilOp;
extern const CatalogOp<GpuCall<ProbeParams>> kProbeOp;
extern const CatalogOp<FusedCall> kPostPreOp;

// `bytes` is the size of x.
inline pack::Shape shape_of(int world, int64_t bytes) { return {world, bytes}; }

inline pack::Shape fused_shape_of(Type type, int64_t streams, int64_t hidden, int world, int64_t tokens) {
  return {static_cast<int64_t>(type), streams, hidden, world, tokens};
}

// Whether one launch can serve a boundary of that shape.
bool can_fuse(const pack::Shape& shape);

}  // namespace sennit::comm
