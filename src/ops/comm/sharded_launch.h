// How the ranks of a sharded boundary in one launch lay it over their inboxes and staging buffers. All come
// to the same plan, with tokens or without.
#pragma once

#include "ops/comm/launch.h"
#include "ops/comm/sharded.h"

namespace sennit::comm {

// The forms of y that are gathered, in the order of their labels in a tuned table.
enum class Gather : uint8_t { kY, kFp8, kBoth };

struct ShardedSize {
  Type type;
  int64_t hidden;
  int world;
  Gather gather;
  int64_t most_tokens;  // of a rank

  static ShardedSize of(ShardedBoundary& boundary, int world);

  [[nodiscard]] int64_t row_bytes() const { return hidden * type_bytes(type); }
  [[nodiscard]] int64_t record_pieces() const;
  [[nodiscard]] bool stages_records() const;

  [[nodiscard]] bool fits_inbox(Algorithm algorithm) const;
  // Beside an x of this size.
  [[nodiscard]] bool fits_staging(uint64_t x_bytes, uint64_t buffer_bytes) const;
};

struct ShardedCall {
  ExchangeCall scatter;
  ShardedBoundary& checked;
  mhc::BoundaryCall own;
  Chosen<ShardedLaunch> idle;  // for a rank with no tokens
};

// The same exchange, with its work divided among so many blocks.
ShardedExchange spread(ShardedExchange exchange, uint32_t blocks);

using LaunchSharded = void (*)(const pack::LoadedKernel& kernel, const ShardedLaunch& launch);

// `algorithm` is for x: one shot for a pair that pushes, or else two.
void launch_sharded(Algorithm algorithm, Fused tier, LaunchSharded launch, const pack::LoadedKernel& kernel,
                    const ShardedCall& call);

}  // namespace sennit::comm
