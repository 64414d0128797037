// What the collectives' launch functions are given, and how they cut the work into chunks.
#pragma once

#include "ops/comm/check.h"
#include "ops/comm/params.h"
#include "ops/mhc/launch.h"

namespace sennit::comm {

// A launch whose blocks draw chunks has a ticket for each chunk and one for each block, under 1024 in all.
inline constexpr int kMaxFusedBlocks = 256;

struct ExchangeCall {
  device::Device& gpu;
  const Call& call;
  const Channel& channel;
  uint32_t nonce;
  bool pdl;
};

// The exchange's result is the boundary's x.
struct FusedCall {
  ExchangeCall exchange;
  mhc::BoundaryCall boundary;
};

// What a sharded boundary's kernel is given, once the ranks' common plan is made.
struct ShardedLaunch {
  const mhc::BoundaryCall& boundary;  // of this rank's tokens
  const ShardedExchange& exchange;    // not yet spread
  bool pdl;
};

// Not yet cut.
Params params_for(const ExchangeCall& exchange, Algorithm algorithm);

// A chunk is a whole number of granules of units.
void cut(Params& p, uint32_t unit_bytes, uint32_t granule, uint32_t most_chunks);

}  // namespace sennit::comm
