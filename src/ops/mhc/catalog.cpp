#include "ops/mhc/catalog.h"

#include <fmt/format.h>
#include <sennit/mhc.h>

#include "core/tensor.h"
#include "ops/mhc/portable/params.h"
#include "ops/mhc/sm90/params.h"

namespace sennit::mhc {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

enum Column : size_t { kType, kStreams, kHidden, kTokens };

bool accepts_tuned(const KernelSpec& /*kernel*/, const Shape& shape) { return is_tuned_shape(shape); }

template <Type kOwn, bool kUsual>
bool accepts_portable(const KernelSpec& /*kernel*/, const Shape& shape) {
  return shape[kType] == static_cast<int64_t>(kOwn) && (!kUsual || is_usual_shape(shape));
}

template <bool kUsual>
constexpr std::array kAcceptsPortable{accepts_portable<Type::kBFloat16, kUsual>,
                                      accepts_portable<Type::kFloat16, kUsual>,
                                      accepts_portable<Type::kFloat32, kUsual>};

KernelSpec sm90_boundary(const char* source, int stages) {
  return {.name = fmt::format("mhc_sm90_{}_s{}", source, stages),
          .source = "ops/mhc/sm90/boundary.cu",
          .defines = {fmt::format("SENNIT_STAGES={}", stages)},
          .features = {"cp_async", "mma_bf16", "fp8_convert", "pdl", "tma", "setmaxnreg"},
          .targets = {"sm_90a"},
          .order = "slices",
          .threads = sm90::kThreads,
          .shared_bytes = sm90::kMaxSharedBytes,
          .variant = kSm90Boundary - stages,
          .accepts = accepts_tuned};
}

void add_sm90(Op op, std::vector<KernelSpec>& kernels) {
  const size_t first = kernels.size();
  if (op == Op::kMhcPost) {
    kernels.push_back({.name = "mhc_sm90_post",
                       .source = "ops/mhc/sm90/post.cu",
                       .features = {"pdl", "setmaxnreg"},
                       .targets = {"sm_90a"},
                       .threads = kPostThreads,
                       .variant = kSm90Post,
                       .accepts = accepts_tuned});
  } else {
    const char* source = op == Op::kMhcPostPre ? "mix" : op == Op::kMhcExpandPre ? "expand" : "residual";
    for (const int stages : {3, 4, 2}) kernels.push_back(sm90_boundary(source, stages));
  }
  kernels[first].suits = always;
  kernels[first].rule = "bf16, 4 streams and a hidden size that is a multiple of 1024";
}

void add_portable(pack::OpSpec& op) {
  for (const Type type : {Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
    for (const bool usual : {true, false}) op.kernels.push_back(portable_kernel(type, usual));
    for (const int tokens : {4, 1})
      op.retired.push_back(
          fmt::format("mhc_portable_{}_t{}", kTypeLabels[static_cast<size_t>(type)], tokens));
  }
}

std::vector<Shape> probes() {
  std::vector<Shape> shapes;
  for (const Type type : {Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
    for (const int64_t streams : {1, 4, kMaxStreams}) {
      for (const int64_t hidden : {100, 4096}) {
        for (const int64_t tokens : {1, 4096}) shapes.push_back(shape_of(type, streams, hidden, tokens));
      }
    }
  }
  return shapes;
}

}  // namespace

bool is_tuned_shape(const Shape& shape) {
  return shape[kType] == static_cast<int64_t>(Type::kBFloat16) && shape[kStreams] == sm90::kStreams &&
         shape[kHidden] % sm90::kHiddenStep == 0 && shape[kHidden] <= sm90::kMaxHidden;
}

bool is_usual_shape(const Shape& shape) {
  return shape[kStreams] == portable::kUsualStreams &&
         shape[kHidden] * type_bytes(static_cast<Type>(shape[kType])) % 16 == 0 &&
         shape[kStreams] * shape[kHidden] <= portable::kMaxShortRow;
}

KernelSpec portable_kernel(Type type, bool usual) {
  const auto index = static_cast<size_t>(type);
  return {.name = fmt::format("mhc_portable_{}_{}", kTypeLabels.at(index), usual ? "n4" : "any"),
          .source = "ops/mhc/portable/boundary.cu",
          .defines = {fmt::format("SENNIT_TYPE={}", kTypeLabels.at(index))},
          .features = {"mma_bf16|mfma|wmma"},
          .order = "panels",
          .threads = portable::kThreads,
          .shared_bytes = sizeof(portable::Shared),
          .variant = kPortable,
          .accepts = (usual ? kAcceptsPortable<true> : kAcceptsPortable<false>).at(index),
          .suits = always,
          .rule = usual ? "4 streams, and rows of whole 16 bytes and at most 65536 values" : "any shape"};
}

pack::OpSpec describe(Op op) {
  constexpr std::array kNames{"mhc.post_pre", "mhc.pre", "mhc.expand_pre", "mhc.post", "mhc.head"};
  pack::OpSpec spec{.name = kNames.at(static_cast<size_t>(op)),
                    .dimensions = {{.name = "dtype", .labels = {kTypeLabels.begin(), kTypeLabels.end()}},
                                   {.name = "streams", .most = kMaxStreams},
                                   {.name = "hidden", .most = SENNIT_MHC_MAX_HIDDEN},
                                   {.name = "tokens", .most = SENNIT_MHC_MAX_TOKENS, .batch = true}},
                    .kernels = {},
                    .probes = probes(),
                    .layout_headers = {"core/host_device.h", "ops/mhc/params.h", "ops/mhc/portable/params.h",
                                       "ops/mhc/sm90/params.h"}};
  add_sm90(op, spec.kernels);
  add_portable(spec);
  return spec;
}

}  // namespace sennit::mhc
