#include "ops/comm/catalog.h"

#include <sennit/comm.h>

#include "ops/comm/portable/launch.h"

namespace sennit::comm {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

enum Column : size_t { kWorld, kBytes };

// Packets double the traffic and save two fences and a crossing, so they suit what is bound by latency.
// One shot sends a shard to each peer, and two shots send under twice the whole.
constexpr int64_t kMostOneShotBytes = 512 << 10;  // sent to all peers together

int64_t packets_in(int64_t bytes) { return ceil_div<int64_t>(bytes, kPacketBytes); }

constexpr const char* kPush = "ops/comm/portable/push.cu";
constexpr const char* kPull = "ops/comm/portable/pull.cu";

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

Description<ShardedLaunch> describe_idle() {
  Description<ShardedLaunch> op{plain_spec("comm.idle")};
  op.spec.layout_headers.emplace_back("ops/mhc/params.h");
  op.add(for_any_size("comm_post_pre_sharded_idle", "ops/comm/portable/idle.cu", kWorkers), launch_idle);
  return op;
}

}  // namespace

bool fits_two_shots(int64_t bytes, int64_t world) {
  const int64_t packets = packets_in(bytes);
  return packets < kInboxPackets && world * Owners::of(packets, world).pitch + packets <= kInboxPackets;
}

pack::OpSpec with_protocol(pack::OpSpec spec) {
  spec.layout_headers.insert(spec.layout_headers.end(), {"ops/comm/protocol.h", "ops/comm/params.h"});
  return spec;
}

const CatalogOp<ExchangeCall> kAllReduceOp(describe_all_reduce);
const CatalogOp<ExchangeCall> kAllGatherOp(describe_all_gather);
const CatalogOp<ExchangeCall> kReduceScatterOp(describe_reduce_scatter);
const CatalogOp<ExchangeCall> kAgreeOp(describe_agree);
const CatalogOp<GpuCall<SkipParams>> kSkipOp(describe_skip);
const CatalogOp<GpuCall<SpoilParams>> kSpoilOp(describe_spoil);
const CatalogOp<GpuCall<ProbeParams>> kProbeOp(describe_probe);
const CatalogOp<ShardedLaunch> kIdleOp(describe_idle);

}  // namespace sennit::comm
