#include "ops/catalog.h"

#include "ops/comm/catalog.h"
#include "ops/fp8/kernels.h"
#include "ops/mhc/catalog.h"
#include "ops/mhc_backward/launch.h"

namespace sennit {

const pack::Catalog& catalog() {
  // Never destroyed: another thread may launch while the process exits.
  static const auto* const ops = new pack::Catalog{
      mhc::describe(Op::kMhcPostPre),
      mhc::describe(Op::kMhcPre),
      mhc::describe(Op::kMhcExpandPre),
      mhc::describe(Op::kMhcPost),
      mhc::describe(Op::kMhcHead),
      fp8::describe_cast(),
      fp8::describe_product(),
      mhc::backward::describe(Op::kMhcBackwardSums),
      mhc::backward::describe(Op::kMhcBackwardFactors),
      mhc::backward::describe(Op::kMhcBackwardRows),
      mhc::backward::describe(Op::kMhcBackwardTotals),
      comm::describe(Op::kCommAllReduce),
      comm::describe(Op::kCommAllGather),
      comm::describe(Op::kCommReduceScatter),
      comm::describe(Op::kCommAgree),
      comm::describe(Op::kCommSkip),
      comm::describe(Op::kCommSpoil),
      comm::describe(Op::kCommProbe),
      comm::describe(Op::kCommPostPre),
  };
  return *ops;
}

}  // namespace sennit
