#include "ops/comm/catalog.h"

#include <fmt/format.h>
#include <sennit/comm.h>

#include "core/tensor.h"
#include "ops/comm/portable/launch.h"
#include "ops/comm/sm90/launch.h"
#include "ops/mhc/catalog.h"

namespace sennit::comm {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

enum Column : size_t { kWorld, kBytes };
enum FusedColumn : size_t { kType, kStreams, kHidden, kFusedWorld, kTokens };

// Packets double the traffic and save two fences and a crossing, so they suit what is bound by latency.
// One shot sends a shard to each peer, and two shots send under twice the whole.
constexpr int64_t kMostOneShotBytes = 512 << 10;  // sent to all peers together
constexpr int64_t kMostTwoShotBytes = 1 << 20;

int64_t packets_in(int64_t bytes) { return ceil_div<int64_t>(bytes, kPacketBytes); }

bool fits_two_shots(int64_t bytes, int64_t world) {
  const int64_t packets = packets_in(bytes);
  return packets < kInboxPackets && world * Owners::of(packets, world).pitch + packets <= kInboxPackets;
}

constexpr const char* kPush = "ops/comm/portable/push.cu";
constexpr const char* kPull = "ops/comm/portable/pull.cu";

pack::OpSpec with_protocol(pack::OpSpec spec) {
  spec.layout_headers.insert(spec.layout_headers.end(), {"ops/comm/protocol.h", "ops/comm/params.h"});
  return spec;
}

pack::OpSpec plain_spec(const char* name) {
  pack::OpSpec spec{.name = name,
                    .dimensions = {{.name = "ranks", .most = kMaxRanks},
                                   {.name = "bytes", .most = SENNIT_COMM_MAX_BYTES, .batch = true}},
                    .layout_headers = {"core/host_device.h"}};
  for (const int world : {2, kMaxRanks}) {
    for (const int64_t bytes : {1 << 10, 1 << 20, 1 << 26}) spec.probes.push_back(shape_of(world, bytes));
  }
  return with_protocol(std::move(spec));
}

LaunchFunction<ExchangeCall> by(Algorithm algorithm) { return std::bind_front(launch_collective, algorithm); }

KernelSpec for_any_size(const char* name, const char* source, unsigned threads = kThreads) {
  return {.name = name, .source = source, .threads = threads, .suits = always, .rule = "any size"};
}

KernelSpec push_one_shot(const char* name, bool scatters) {
  const auto shard_bytes = [scatters](const Shape& shape) {
    return scatters ? ceil_div(shape[kBytes], shape[kWorld]) : shape[kBytes];
  };
  KernelSpec kernel = for_any_size(name, kPush);
  kernel.accepts = [=](const Shape& shape) {
    return shape[kWorld] * packets_in(shard_bytes(shape)) <= kInboxPackets;
  };
  kernel.suits = [=](const Shape& shape, int) {
    return (shape[kWorld] - 1) * shard_bytes(shape) <= kMostOneShotBytes;
  };
  kernel.rule = "at most 512 KiB sent to all peers together";
  return kernel;
}

Description<ExchangeCall> describe_all_reduce() {
  KernelSpec two_shot = for_any_size("comm_all_reduce_push_two_shot", kPush);
  two_shot.accepts = [](const Shape& shape) { return fits_two_shots(shape[kBytes], shape[kWorld]); };
  two_shot.suits = [](const Shape& shape, int) {
    return shape[kWorld] > 2 && shape[kBytes] <= kMostTwoShotBytes;
  };
  two_shot.rule = "more than 2 ranks and at most 1 MiB";
  KernelSpec pair = for_any_size("comm_all_reduce_pull_one_shot", kPull);
  pair.suits = [](const Shape& shape, int) { return shape[kWorld] <= 2; };
  pair.rule = "at most 2 ranks";

  Description<ExchangeCall> op{plain_spec("comm.all_reduce")};
  op.spec.is_main = true;
  op.add(push_one_shot("comm_all_reduce_push_one_shot", /*scatters=*/false), by(Algorithm::kPushOneShot));
  op.add(two_shot, by(Algorithm::kPushTwoShot));
  op.add(pair, by(Algorithm::kPullOneShot));
  op.add(for_any_size("comm_all_reduce_pull_two_shot", kPull), by(Algorithm::kPullTwoShot));
  return op;
}

Description<ExchangeCall> describe_all_gather() {
  Description<ExchangeCall> op{plain_spec("comm.all_gather")};
  op.add(push_one_shot("comm_all_gather_push", /*scatters=*/false), by(Algorithm::kPushOneShot));
  op.add(for_any_size("comm_all_gather_pull", kPull), by(Algorithm::kPullOneShot));
  return op;
}

Description<ExchangeCall> describe_reduce_scatter() {
  Description<ExchangeCall> op{plain_spec("comm.reduce_scatter")};
  op.add(push_one_shot("comm_reduce_scatter_push", /*scatters=*/true), by(Algorithm::kPushOneShot));
  op.add(for_any_size("comm_reduce_scatter_pull", kPull), by(Algorithm::kPullOneShot));
  return op;
}

Description<ExchangeCall> describe_agree() {
  Description<ExchangeCall> op{plain_spec("comm.agree")};
  op.add(for_any_size("comm_agree", kPush), by(Algorithm::kElsewhere));
  return op;
}

template <class ControlParams, int kBlocks = 1>
Description<GpuCall<ControlParams>> describe_control(const char* name, const char* kernel) {
  Description<GpuCall<ControlParams>> op{plain_spec(name)};
  op.add(for_any_size(kernel, "ops/comm/portable/control.cu", kHeaderLanes),
         launch_control<ControlParams, kBlocks>);
  return op;
}

constexpr int kSpoilBlocks = 256;

auto describe_skip() { return describe_control<SkipParams>("comm.skip", "comm_skip"); }
auto describe_spoil() { return describe_control<SpoilParams, kSpoilBlocks>("comm.spoil", "comm_spoil"); }
auto describe_probe() { return describe_control<ProbeParams>("comm.probe", "comm_probe"); }

Type type_of(const Shape& shape) { return static_cast<Type>(shape[kType]); }

Shape boundary_of(const Shape& shape) {
  return mhc::shape_of(type_of(shape), shape[kStreams], shape[kHidden], shape[kTokens]);
}

// Each has the reduction order of the mHC kernel that it is made from, and is chosen where that one is.
void add_sm90_fused(Description<FusedCall>& op, const char* name, Algorithm algorithm, const char* rule) {
  KernelSpec kernel = mhc::sm90_kernel();
  kernel.name = name;
  kernel.source = "ops/comm/sm90/post_pre.cu";
  kernel.defines = {};
  kernel.shared_bytes = kFusedSharedBytes;
  kernel.accepts = [algorithm](const Shape& shape) {
    return mhc::is_tuned_shape(boundary_of(shape)) &&
           (algorithm == Algorithm::kPushTwoShot || shape[kFusedWorld] == 2);
  };
  kernel.rule += rule;
  op.add(std::move(kernel), std::bind_front(launch_sm90_fused, algorithm));
}

KernelSpec portable_fused(Type type) {
  KernelSpec kernel = mhc::portable_kernel(type, true);
  kernel.name = fmt::format("comm_post_pre_portable_{}", kTypeLabels.at(static_cast<size_t>(type)));
  kernel.source = "ops/comm/portable/post_pre.cu";
  kernel.accepts = [type](const Shape& shape) {
    return type_of(shape) == type && mhc::is_usual_shape(boundary_of(shape));
  };
  return kernel;
}

Description<FusedCall> describe_fused() {
  Description<FusedCall> op{with_protocol(mhc::boundary_spec("comm.post_pre"))};
  op.spec.dimensions.insert(op.spec.dimensions.begin() + kFusedWorld, {.name = "ranks", .most = kMaxRanks});
  op.spec.probes.clear();
  add_sm90_fused(op, "comm_post_pre_sm90_one_shot", Algorithm::kPushOneShot, ", on 2 ranks");
  add_sm90_fused(op, "comm_post_pre_sm90_two_shot", Algorithm::kPushTwoShot, "");
  for (const Type type : kWideTypes) {
    op.add(portable_fused(type), launch_portable_fused);
    for (const int64_t hidden : {104, 4096}) {
      for (const int world : {2, kMaxRanks})
        op.spec.probes.push_back(fused_shape_of(type, 4, hidden, world, 1));
    }
  }
  return op;
}

}  // namespace

const CatalogOp<ExchangeCall> kAllReduceOp(describe_all_reduce);
const CatalogOp<ExchangeCall> kAllGatherOp(describe_all_gather);
const CatalogOp<ExchangeCall> kReduceScatterOp(describe_reduce_scatter);
const CatalogOp<ExchangeCall> kAgreeOp(describe_agree);
const CatalogOp<GpuCall<SkipParams>> kSkipOp(describe_skip);
const CatalogOp<GpuCall<SpoilParams>> kSpoilOp(describe_spoil);
const CatalogOp<GpuCall<ProbeParams>> kProbeOp(describe_probe);
const CatalogOp<FusedCall> kPostPreOp(describe_fused);

bool can_fuse(const Shape& shape) {
  const int64_t row_bytes = shape[kHidden] * type_bytes(type_of(shape));
  return mhc::is_usual_shape(boundary_of(shape)) &&
         fits_two_shots(row_bytes * shape[kTokens], shape[kFusedWorld]);
}

}  // namespace sennit::comm
