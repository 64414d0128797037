#include "ops/mhc/catalog.h"

#include <fmt/format.h>
#include <sennit/mhc.h>

#include "core/tensor.h"
#include "ops/mhc/portable/launch.h"
#include "ops/mhc/sm90/launch.h"

namespace sennit::mhc {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

enum Column : size_t { kType, kStreams, kHidden, kTokens };

constexpr auto kTunedRule = "bf16, 4 streams and a hidden size that is a multiple of 1024";

KernelSpec sm90_decode() {
  return {.name = "mhc_sm90_decode",
          .source = "ops/mhc/sm90/decode.cu",
          .features = {"cp_async", "mma_bf16", "fp8_convert", "pdl", "tma"},
          .targets = {"sm_90a"},
          .order = "slices",
          .threads = sm90::kDecodeThreads,
          .shared_bytes = sm90::kMaxSharedBytes,
          .accepts =
              [](const Shape& shape) {
                return is_tuned_shape(shape) && shape[kHidden] <= sm90::kMaxDecodeHidden &&
                       shape[kTokens] <= sm90::kMaxDecodeTokens;
              },
          .suits =
              [](const Shape& shape, int sm_count) {
                return sm90::decode_blocks(shape[kTokens], shape[kHidden]) <= sm_count + sm_count / 8;
              },
          .rule = "so few tokens that it has about an SM for each block"};
}

KernelSpec sm90_boundary(const char* source, int stages) {
  return {.name = fmt::format("mhc_sm90_{}_s{}", source, stages),
          .source = "ops/mhc/sm90/boundary.cu",
          .features = {"cp_async", "mma_bf16", "fp8_convert", "pdl", "tma", "setmaxnreg"},
          .targets = {"sm_90a"},
          .order = "slices",
          .threads = sm90::kThreads,
          .shared_bytes = sm90::kMaxSharedBytes,
          .accepts = is_tuned_shape,
          .suits = stages == 3 ? always : nullptr,
          .rule = stages == 3 ? kTunedRule : "",
          .same_code_as = stages == 3 ? "" : fmt::format("mhc_sm90_{}_s3", source)};
}

void add_sm90(Op op, Description<BoundaryCall>& description) {
  if (op == Op::kPost) {
    description.add({.name = "mhc_sm90_post",
                     .source = "ops/mhc/sm90/post.cu",
                     .features = {"pdl", "setmaxnreg"},
                     .targets = {"sm_90a"},
                     .threads = kPostThreads,
                     .accepts = is_tuned_shape,
                     .suits = always,
                     .rule = kTunedRule},
                    sm90::launch_post);
  } else {
    if (op == Op::kPostPre) description.add(sm90_decode(), ReadsTerms{sm90::launch_decode});
    const char* source = op == Op::kPostPre ? "mix" : op == Op::kExpandPre ? "expand" : "residual";
    for (const int stages : {3, 4, 2})
      description.add(sm90_boundary(source, stages), std::bind_front(sm90::launch_boundary, stages));
  }
}

std::vector<Shape> probes() {
  std::vector<Shape> shapes;
  for (const Type type : kWideTypes) {
    for (const int64_t streams : {1, 4, kMaxStreams}) {
      for (const int64_t hidden : {100, 4096}) {
        for (const int64_t tokens : {1, 4096}) shapes.push_back(shape_of(type, streams, hidden, tokens));
      }
    }
  }
  return shapes;
}

template <Op kOp>
Description<BoundaryCall> describe_one() {
  return describe(kOp);
}

Description<BoundaryCall> describe_sum_terms() {
  Description<BoundaryCall> description{boundary_spec("mhc.sum_terms")};
  description.add({.name = "mhc_portable_sum_terms",
                   .source = "ops/mhc/portable/sum_terms.cu",
                   .threads = portable::kSumThreads,
                   .suits = always,
                   .rule = "any shape"},
                  portable::launch_sum_terms);
  return description;
}

// In the order of Op.
const CatalogOp<BoundaryCall> kOps[]{{describe_one<Op::kPostPre>},
                                     {describe_one<Op::kPre>},
                                     {describe_one<Op::kExpandPre>},
                                     {describe_one<Op::kPost>},
                                     {describe_one<Op::kHead>}};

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

KernelSpec sm90_kernel() { return sm90_boundary("mix", 3); }

KernelSpec portable_kernel(Type type, bool usual) {
  const auto index = static_cast<size_t>(type);
  return {.name = fmt::format("mhc_portable_{}_{}", kTypeLabels.at(index), usual ? "n4" : "any"),
          .source = "ops/mhc/portable/boundary.cu",
          .defines = {fmt::format("SENNIT_TYPE={}", kTypeLabels.at(index))},
          .features = {"mma_bf16|mfma|wmma"},
          .order = "panels",
          .threads = portable::kThreads,
          .shared_bytes = sizeof(portable::Shared),
          .accepts =
              [=](const Shape& shape) {
                return shape[kType] == static_cast<int64_t>(type) && (!usual || is_usual_shape(shape));
              },
          .suits = always,
          .rule = usual ? "4 streams, and rows of whole 16 bytes and at most 65536 values" : "any shape"};
}

pack::OpSpec boundary_spec(const char* name) {
  return {.name = name,
          .dimensions = {{.name = "dtype", .labels = {kTypeLabels.begin(), kTypeLabels.end()}},
                         {.name = "streams", .most = kMaxStreams},
                         {.name = "hidden", .most = SENNIT_MHC_MAX_HIDDEN},
                         {.name = "tokens", .most = SENNIT_MHC_MAX_TOKENS, .batch = true}},
          .probes = probes(),
          .layout_headers = {"core/host_device.h", "ops/mhc/params.h", "ops/mhc/portable/params.h",
                             "ops/mhc/sm90/params.h"}};
}

Description<BoundaryCall> describe(Op op) {
  constexpr std::array kNames{"mhc.post_pre", "mhc.pre", "mhc.expand_pre", "mhc.post", "mhc.head"};
  Description<BoundaryCall> description{boundary_spec(kNames.at(static_cast<size_t>(op)))};
  description.spec.is_main = op == Op::kPostPre;
  add_sm90(op, description);
  for (const Type type : kWideTypes) {
    for (const bool usual : {true, false}) description.add(portable_kernel(type, usual), portable::launch);
  }
  return description;
}

const CatalogOp<BoundaryCall> kSumTermsOp(describe_sum_terms);

const CatalogOp<BoundaryCall>& catalog_op(Op op) { return kOps[static_cast<size_t>(op)]; }

}  // namespace sennit::mhc
