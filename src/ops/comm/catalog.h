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
extern const CatalogOp<ShardedLaunch> kIdleOp;  // a sharded boundary, on a rank with no tokens

// `bytes` is the size of x.
inline pack::Shape shape_of(int world, int64_t bytes) { return {world, bytes}; }

// Of an all-reduce that the rules send in packets.
inline constexpr int64_t kMostTwoShotBytes = 1 << 20;

// Whether an inbox holds one of so many bytes.
bool fits_two_shots(int64_t bytes, int64_t world);

// The same op, with the headers that lay out what ranks share.
pack::OpSpec with_protocol(pack::OpSpec spec);

}  // namespace sennit::comm
