#include "ops/comm/fused_catalog.h"

#include <fmt/format.h>

#include "ops/comm/catalog.h"
#include "ops/comm/portable/launch.h"
#include "ops/comm/sm90/launch.h"
#include "ops/mhc/catalog.h"

namespace sennit::comm {
namespace {

using pack::KernelSpec;
using pack::Shape;

enum FusedColumn : size_t { kType, kStreams, kHidden, kRanks, kTokens, kGather = kTokens, kShardedTokens };

// Beyond this a sharded boundary's packets cost more than the flags that they spare.
constexpr int64_t kMostPushedBytes = 512 << 10;  // of x
constexpr const char* kPushRule = ", with at most 512 KiB of x";

Type type_of(const Shape& shape) { return static_cast<Type>(shape[kType]); }

// For the questions that do not depend on the tokens.
Shape boundary_of(const Shape& shape) {
  return mhc::shape_of(type_of(shape), shape[kStreams], shape[kHidden], 1);
}

ShardedSize size_of(const Shape& shape) {
  return {type_of(shape), shape[kHidden], static_cast<int>(shape[kRanks]),
          static_cast<Gather>(shape[kGather]), ceil_div(shape[kShardedTokens], shape[kRanks])};
}

pack::OpSpec fused_spec(const char* name) {
  pack::OpSpec spec = with_protocol(mhc::boundary_spec(name));
  spec.dimensions.insert(spec.dimensions.begin() + kRanks, {.name = "ranks", .most = kMaxRanks});
  spec.probes.clear();
  return spec;
}

// Each has the reduction order of the mHC kernel that it is made from, and is chosen where that one is.
KernelSpec sm90_fused(const char* name, const char* source, Algorithm algorithm) {
  KernelSpec kernel = mhc::sm90_kernel();
  kernel.name = name;
  kernel.source = source;
  kernel.shared_bytes = kFusedSharedBytes;
  const bool is_for_pair = algorithm == Algorithm::kPushOneShot;
  kernel.accepts = [=](const Shape& shape) {
    return mhc::is_tuned_shape(boundary_of(shape)) && (!is_for_pair || shape[kRanks] == 2);
  };
  if (is_for_pair) kernel.rule += ", on 2 ranks";
  return kernel;
}

KernelSpec portable_fused(const char* prefix, const char* source, Type type) {
  KernelSpec kernel = mhc::portable_kernel(type, true);
  kernel.name = fmt::format("{}_portable_{}", prefix, kTypeLabels.at(static_cast<size_t>(type)));
  kernel.source = source;
  kernel.accepts = [type](const Shape& shape) {
    return type_of(shape) == type && mhc::is_usual_shape(boundary_of(shape));
  };
  return kernel;
}

Description<FusedCall> describe_fused() {
  Description<FusedCall> op{fused_spec("comm.post_pre")};
  const auto add_sm90 = [&](const char* name, Algorithm algorithm) {
    op.add(sm90_fused(name, "ops/comm/sm90/post_pre.cu", algorithm),
           std::bind_front(launch_sm90_fused, algorithm));
  };
  add_sm90("comm_post_pre_sm90_one_shot", Algorithm::kPushOneShot);
  add_sm90("comm_post_pre_sm90_two_shot", Algorithm::kPushTwoShot);
  for (const Type type : kWideTypes) {
    op.add(portable_fused("comm_post_pre", "ops/comm/portable/post_pre.cu", type), launch_portable_fused);
    for (const int64_t hidden : {104, 4096}) {
      for (const int world : {2, kMaxRanks})
        op.spec.probes.push_back(fused_shape_of(type, 4, hidden, world, 1));
    }
  }
  return op;
}

void add_sharded(Description<ShardedCall>& op, KernelSpec kernel, Algorithm algorithm, Fused tier) {
  kernel.accepts = [algorithm, fuses = kernel.accepts](const Shape& shape) {
    return fuses(shape) && can_fuse_sharded(shape) && size_of(shape).fits_inbox(algorithm);
  };
  if (algorithm == Algorithm::kPushTwoShot) {
    kernel.suits = [](const Shape& shape, int) {
      return size_of(shape).row_bytes() * shape[kShardedTokens] <= kMostPushedBytes;
    };
    kernel.rule += kPushRule;
  }
  const LaunchSharded launch = tier == Fused::kSm90 ? launch_sm90_sharded : launch_portable_sharded;
  op.add(std::move(kernel), std::bind_front(launch_sharded, algorithm, tier, launch));
}

Description<ShardedCall> describe_sharded() {
  Description<ShardedCall> op{fused_spec("comm.post_pre_sharded")};
  op.spec.dimensions.insert(op.spec.dimensions.begin() + kGather,
                            {.name = "gather", .labels = {"y", "fp8", "both"}});
  const auto add_sm90 = [&](const char* name, Algorithm algorithm) {
    add_sharded(op, sm90_fused(name, "ops/comm/sm90/sharded.cu", algorithm), algorithm, Fused::kSm90);
  };
  add_sm90("comm_post_pre_sharded_sm90_pair", Algorithm::kPushOneShot);
  add_sm90("comm_post_pre_sharded_sm90_push", Algorithm::kPushTwoShot);
  add_sm90("comm_post_pre_sharded_sm90_pull", Algorithm::kPullTwoShot);
  for (const Type type : kWideTypes) {
    KernelSpec kernel = portable_fused("comm_post_pre_sharded", "ops/comm/portable/sharded.cu", type);
    add_sharded(op, kernel, Algorithm::kPushTwoShot, Fused::kPortable);
    kernel.same_code_as = kernel.name;
    kernel.name += "_pull";
    add_sharded(op, kernel, Algorithm::kPullTwoShot, Fused::kPortable);
    for (const int64_t hidden : {2880, 4096}) {
      for (const int world : {2, kMaxRanks}) {
        for (const int64_t tokens : {1, 200})
          op.spec.probes.push_back(sharded_shape_of({type, hidden, world, Gather::kBoth, tokens}, 4));
      }
    }
  }
  return op;
}

}  // namespace

const CatalogOp<FusedCall> kPostPreOp(describe_fused);
const CatalogOp<ShardedCall> kShardedOp(describe_sharded);

bool can_fuse(const Shape& shape) {
  const int64_t row_bytes = shape[kHidden] * type_bytes(type_of(shape));
  return mhc::is_usual_shape(boundary_of(shape)) && fits_two_shots(row_bytes * shape[kTokens], shape[kRanks]);
}

// A row of y_fp8 must be whole pieces too.
bool can_fuse_sharded(const Shape& shape) {
  return mhc::is_usual_shape(boundary_of(shape)) && shape[kHidden] % kPieceBytes == 0 &&
         size_of(shape).fits_inbox(Algorithm::kPullTwoShot);
}

}  // namespace sennit::comm
