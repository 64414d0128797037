#include "ops/comm/catalog.h"

#include <fmt/format.h>
#include <sennit/comm.h>

#include "core/tensor.h"
#include "ops/comm/params.h"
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

template <bool kScatters>
int64_t shard_bytes(const Shape& shape) {
  return kScatters ? ceil_div(shape[kBytes], shape[kWorld]) : shape[kBytes];
}

template <bool kScatters>
KernelSpec push_one_shot(const char* name) {
  return {
      .name = name,
      .source = "ops/comm/portable/push.cu",
      .threads = kThreads,
      .variant = static_cast<int>(Algorithm::kPushOneShot),
      .accepts =
          [](const KernelSpec&, const Shape& shape) {
            return shape[kWorld] * packets_in(shard_bytes<kScatters>(shape)) <= kInboxPackets;
          },
      .suits = [](const KernelSpec&, const Shape& shape,
                  int) { return (shape[kWorld] - 1) * shard_bytes<kScatters>(shape) <= kMostOneShotBytes; },
      .rule = "at most 512 KiB sent to all peers together"};
}

KernelSpec push_two_shot() {
  return {.name = "comm_all_reduce_push_two_shot",
          .source = "ops/comm/portable/push.cu",
          .threads = kThreads,
          .variant = static_cast<int>(Algorithm::kPushTwoShot),
          .accepts = [](const KernelSpec&,
                        const Shape& shape) { return fits_two_shots(shape[kBytes], shape[kWorld]); },
          .suits = [](const KernelSpec&, const Shape& shape,
                      int) { return shape[kWorld] > 2 && shape[kBytes] <= kMostTwoShotBytes; },
          .rule = "more than 2 ranks and at most 1 MiB"};
}

KernelSpec for_any_size(const char* name, const char* source, Algorithm algorithm) {
  return {.name = name,
          .source = source,
          .threads = kThreads,
          .variant = static_cast<int>(algorithm),
          .suits = always,
          .rule = "any size"};
}

KernelSpec control(const char* name) {
  KernelSpec kernel = for_any_size(name, "ops/comm/portable/control.cu", Algorithm::kElsewhere);
  kernel.threads = kHeaderLanes;
  return kernel;
}

std::vector<KernelSpec> kernels_of(Op op) {
  constexpr const char* kPull = "ops/comm/portable/pull.cu";
  if (op == Op::kCommAgree)
    return {for_any_size("comm_agree", "ops/comm/portable/push.cu", Algorithm::kElsewhere)};
  if (op == Op::kCommSkip) return {control("comm_skip")};
  if (op == Op::kCommSpoil) return {control("comm_spoil")};
  if (op == Op::kCommProbe) return {control("comm_probe")};
  if (op == Op::kCommAllGather) {
    return {push_one_shot<false>("comm_all_gather_push"),
            for_any_size("comm_all_gather_pull", kPull, Algorithm::kPullOneShot)};
  }
  if (op == Op::kCommReduceScatter) {
    return {push_one_shot<true>("comm_reduce_scatter_push"),
            for_any_size("comm_reduce_scatter_pull", kPull, Algorithm::kPullOneShot)};
  }
  KernelSpec pair = for_any_size("comm_all_reduce_pull_one_shot", kPull, Algorithm::kPullOneShot);
  pair.suits = [](const KernelSpec&, const Shape& shape, int) { return shape[kWorld] <= 2; };
  pair.rule = "at most 2 ranks";
  return {push_one_shot<false>("comm_all_reduce_push_one_shot"), push_two_shot(), pair,
          for_any_size("comm_all_reduce_pull_two_shot", kPull, Algorithm::kPullTwoShot)};
}

Type type_of(const Shape& shape) { return static_cast<Type>(shape[kType]); }

Shape boundary_of(const Shape& shape) {
  return mhc::shape_of(type_of(shape), shape[kStreams], shape[kHidden], shape[kTokens]);
}

// Each has the reduction order of the mHC kernel that it is made from, and is chosen where that one is.
KernelSpec sm90_fused(const char* name, Algorithm algorithm, const char* rule) {
  KernelSpec kernel = mhc::describe(Op::kMhcPostPre).kernels.front();
  kernel.name = name;
  kernel.source = "ops/comm/sm90/post_pre.cu";
  kernel.defines = {};
  kernel.shared_bytes = kFusedSharedBytes;
  kernel.variant = kSm90Boundary + static_cast<int>(algorithm);
  kernel.accepts = [](const KernelSpec& own, const Shape& shape) {
    return mhc::is_tuned_shape(boundary_of(shape)) &&
           (algorithm_of(own) == Algorithm::kPushTwoShot || shape[kFusedWorld] == 2);
  };
  kernel.suits = always;
  kernel.rule += rule;
  return kernel;
}

template <Type kOwn>
KernelSpec portable_fused() {
  KernelSpec kernel = mhc::portable_kernel(kOwn, true);
  kernel.name = fmt::format("comm_post_pre_portable_{}", kTypeLabels[static_cast<size_t>(kOwn)]);
  kernel.source = "ops/comm/portable/post_pre.cu";
  kernel.variant = static_cast<int>(Algorithm::kPushTwoShot);
  kernel.accepts = [](const KernelSpec&, const Shape& shape) {
    return type_of(shape) == kOwn && mhc::is_usual_shape(boundary_of(shape));
  };
  return kernel;
}

pack::OpSpec describe_fused() {
  pack::OpSpec spec = mhc::describe(Op::kMhcPostPre);
  spec.name = "comm.post_pre";
  spec.dimensions.insert(spec.dimensions.begin() + kFusedWorld, {.name = "ranks", .most = kMaxRanks});
  spec.kernels = {sm90_fused("comm_post_pre_sm90_one_shot", Algorithm::kPushOneShot, ", on 2 ranks"),
                  sm90_fused("comm_post_pre_sm90_two_shot", Algorithm::kPushTwoShot, ""),
                  portable_fused<Type::kBFloat16>(), portable_fused<Type::kFloat16>(),
                  portable_fused<Type::kFloat32>()};
  spec.probes.clear();
  for (const Type type : {Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
    for (const int64_t hidden : {104, 4096}) {
      for (const int world : {2, kMaxRanks}) spec.probes.push_back(fused_shape_of(type, 4, hidden, world, 1));
    }
  }
  return spec;
}

pack::OpSpec describe_plain(Op op) {
  constexpr std::array kNames{"comm.all_reduce", "comm.all_gather", "comm.reduce_scatter", "comm.agree",
                              "comm.skip",       "comm.spoil",      "comm.probe"};
  pack::OpSpec spec{.name = kNames.at(static_cast<size_t>(op) - static_cast<size_t>(Op::kCommAllReduce)),
                    .dimensions = {{.name = "ranks", .most = kMaxRanks},
                                   {.name = "bytes", .most = SENNIT_COMM_MAX_BYTES, .batch = true}},
                    .kernels = kernels_of(op),
                    .probes = {},
                    .layout_headers = {"core/host_device.h"}};
  for (const int world : {2, kMaxRanks}) {
    for (const int64_t bytes : {1 << 10, 1 << 20, 1 << 26}) spec.probes.push_back(shape_of(world, bytes));
  }
  return spec;
}

}  // namespace

bool can_fuse(const Shape& shape) {
  const int64_t row_bytes = shape[kHidden] * type_bytes(type_of(shape));
  return mhc::is_usual_shape(boundary_of(shape)) &&
         fits_two_shots(row_bytes * shape[kTokens], shape[kFusedWorld]);
}

pack::OpSpec describe(Op op) {
  pack::OpSpec spec = op == Op::kCommPostPre ? describe_fused() : describe_plain(op);
  spec.layout_headers.insert(spec.layout_headers.end(), {"ops/comm/protocol.h", "ops/comm/params.h"});
  return spec;
}

}  // namespace sennit::comm
