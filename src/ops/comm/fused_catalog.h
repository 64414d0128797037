// The kernels that fuse a collective into the mHC boundary, as the pack layer sees them.
#pragma once

#include "ops/comm/sharded_launch.h"

namespace sennit::comm {

extern const CatalogOp<FusedCall> kPostPreOp;
extern const CatalogOp<ShardedCall> kShardedOp;

inline pack::Shape fused_shape_of(Type type, int64_t streams, int64_t hidden, int world, int64_t tokens) {
  return {static_cast<int64_t>(type), streams, hidden, world, tokens};
}

// Its tokens are those of the call in which every rank has as many as the busiest.
inline pack::Shape sharded_shape_of(const ShardedSize& size, int64_t streams) {
  return {
      static_cast<int64_t>(size.type), streams, size.hidden, size.world, static_cast<int64_t>(size.gather),
      size.most_tokens * size.world};
}

// The launch function of a choice that is no one kernel. The back end makes its launches.
struct InSteps {
  void operator()(const pack::LoadedKernel& /*kernel*/, const auto& /*call*/) const {}
};

template <class Call>
bool is_in_steps(const Chosen<Call>& choice) {
  return choice.function->template target<InSteps>() != nullptr;
}

}  // namespace sennit::comm
