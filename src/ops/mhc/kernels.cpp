#include "ops/mhc/kernels.h"

#include <fmt/format.h>
#include <sennit/mhc.h>

#include "ops/mhc/sm90_params.h"

namespace sennit::mhc {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

enum Column : size_t { kType, kStreams, kHidden, kTokens };

bool accepts_tuned(const KernelSpec& /*kernel*/, const Shape& shape) { return is_tuned_shape(shape); }

template <Type kOwn>
bool accepts_type(const KernelSpec& /*kernel*/, const Shape& shape) {
  return shape[kType] == static_cast<int64_t>(kOwn);
}

constexpr std::array kAcceptsType{accepts_type<Type::kBFloat16>, accepts_type<Type::kFloat16>,
                                  accepts_type<Type::kFloat32>};

KernelSpec sm90_boundary(const char* source, int stages) {
  return {.name = fmt::format("mhc_sm90_{}_s{}", source, stages),
          .source = "ops/mhc/sm90.cu",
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
                       .source = "ops/mhc/sm90_post.cu",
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

bool fills_the_card(const KernelSpec& kernel, const Shape& shape, int sm_count) {
  return shape[kTokens] >= int64_t{kernel.variant} * sm_count;
}

void add_portable(std::vector<KernelSpec>& kernels) {
  for (size_t type = 0; type < kTypeLabels.size(); ++type) {
    for (const int tokens : {4, 1}) {
      kernels.push_back({.name = fmt::format("mhc_portable_{}_t{}", kTypeLabels[type], tokens),
                         .source = "ops/mhc/portable.cu",
                         .defines = {fmt::format("SENNIT_TYPE={}", kTypeLabels[type])},
                         .order = "rows",
                         .threads = kPortableThreads,
                         .variant = tokens,
                         .accepts = kAcceptsType[type],
                         .suits = tokens == 1 ? always : fills_the_card,
                         .rule = tokens == 1 ? "any shape" : "4 tokens or more for each SM"});
    }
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

pack::OpSpec describe(Op op) {
  constexpr std::array kNames{"mhc.post_pre", "mhc.pre", "mhc.expand_pre", "mhc.post", "mhc.head"};
  pack::OpSpec spec{.name = kNames.at(static_cast<size_t>(op)),
                    .dimensions = {{.name = "dtype", .labels = {kTypeLabels.begin(), kTypeLabels.end()}},
                                   {.name = "streams", .most = kMaxStreams},
                                   {.name = "hidden", .most = SENNIT_MHC_MAX_HIDDEN},
                                   {.name = "tokens", .most = SENNIT_MHC_MAX_TOKENS, .batch = true}},
                    .kernels = {},
                    .probes = probes(),
                    .layout_headers = {"core/host_device.h", "ops/mhc/params.h", "ops/mhc/sm90_params.h"}};
  add_sm90(op, spec.kernels);
  add_portable(spec.kernels);
  return spec;
}

}  // namespace sennit::mhc
