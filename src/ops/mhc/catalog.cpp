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

// For each SM. The longer a row, the longer one warp takes over the batch's last.
int64_t least_solo_tokens(int64_t hidden) {
  if (hidden <= 1024) return 2;
  return hidden <= 1536 ? 5 : 24;
}

// `kernel`, for those of its shapes that pass a test.
KernelSpec only_where(KernelSpec kernel, const std::function<bool(const Shape&)>& passes) {
  kernel.accepts = [passes, takes = kernel.accepts](const Shape& shape) {
    return takes(shape) && passes(shape);
  };
  return kernel;
}

// A token must fit in a block's shared memory, so a card with the least of that takes shorter rows.
KernelSpec sm90_decode(Type type, const char* name, int shared_bytes) {
  KernelSpec kernel = sm90::tuned_kernel(name, "ops/mhc/sm90/decode.cu", type, sm90::kDecodeThreads);
  kernel.shared_bytes = shared_bytes;
  kernel.suits = [](const Shape& shape, int sm_count) {
    return sm90::decode_blocks(shape[kTokens], shape[kHidden]) <= sm_count + sm_count / 8;
  };
  kernel.rule = "so few tokens that it has about an SM for each block";
  return only_where(std::move(kernel), [most = sm90::most_decode_hidden(shared_bytes)](const Shape& shape) {
    return shape[kHidden] <= most && shape[kTokens] <= sm90::kMaxDecodeTokens;
  });
}

KernelSpec sm90_boundary(Type type, const char* source, const char* form) {
  return sm90::tuned_kernel(fmt::format("mhc_sm90_{}_{}", source, form), "ops/mhc/sm90/boundary.cu", type,
                            sm90::kThreads);
}

// A card with little shared memory has room for too few of its tokens.
KernelSpec sm90_solo(Type type, const char* source) {
  KernelSpec kernel = sm90_boundary(type, source, "solo");
  kernel.shared_bytes = sm90::kMaxSharedBytes;
  kernel.suits = [](const Shape& shape, int sm_count) {
    return shape[kTokens] > least_solo_tokens(shape[kHidden]) * sm_count;
  };
  kernel.rule = fmt::format(
      "a hidden size of at most {}, and enough tokens for each SM: from {} to {} by that size",
      sm90::kMaxSoloHidden, least_solo_tokens(sm90::kHiddenStep), least_solo_tokens(sm90::kMaxSoloHidden));
  return only_where(std::move(kernel),
                    [](const Shape& shape) { return shape[kHidden] <= sm90::kMaxSoloHidden; });
}

void add_sm90_post(Type type, Description<BoundaryCall>& description) {
  KernelSpec kernel = sm90::tuned_kernel("mhc_sm90_post", "ops/mhc/sm90/post.cu", type, kPostThreads);
  kernel.order = "";
  kernel.shared_bytes = 0;
  kernel.grows = false;
  description.add(std::move(kernel), sm90::launch_post);
}

void add_sm90(Op op, Type type, Description<BoundaryCall>& description) {
  if (op == Op::kPost) return add_sm90_post(type, description);
  if (op == Op::kPostPre) {
    KernelSpec compact = sm90_decode(type, "mhc_sm90_decode_compact", sm90::kLeastSharedBytes);
    KernelSpec roomy = sm90_decode(type, "mhc_sm90_decode", sm90::kMaxSharedBytes);
    roomy.same_code_as = compact.name;
    description.add(std::move(roomy), ReadsTerms{sm90::launch_decode});
    description.add(std::move(compact), ReadsTerms{sm90::launch_decode});
  }
  const char* source = op == Op::kPostPre ? "mix" : op == Op::kExpandPre ? "expand" : "residual";
  description.add(sm90_solo(type, source), std::bind_front(sm90::launch_boundary, sm90::solo_plan, 3));
  const KernelSpec usual = sm90_boundary(type, source, "s3");
  description.add(usual, std::bind_front(sm90::launch_boundary, sm90::plan, 3));
  for (const int stages : {4, 2}) {
    KernelSpec other = sm90_boundary(type, source, stages == 4 ? "s4" : "s2");
    other.suits = nullptr;
    other.rule = "";
    other.same_code_as = usual.name;
    description.add(std::move(other), std::bind_front(sm90::launch_boundary, sm90::plan, stages));
  }
}

std::vector<Shape> probes() {
  std::vector<Shape> shapes;
  for (const Type type : kWideTypes) {
    for (const int64_t streams : {1, 4, kMaxStreams}) {
      for (const int64_t hidden : {100, 1024, 4096}) {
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
  return sm90::takes(static_cast<Type>(shape[kType]), shape[kStreams], shape[kHidden]);
}

bool is_usual_shape(const Shape& shape) {
  return shape[kStreams] == portable::kUsualStreams &&
         shape[kHidden] * type_bytes(static_cast<Type>(shape[kType])) % 16 == 0 &&
         shape[kStreams] * shape[kHidden] <= portable::kMaxShortRow;
}

KernelSpec sm90_kernel() { return sm90_boundary(Type::kBFloat16, "mix", "s3"); }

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
  for (const Type type : sm90::kTypes) add_sm90(op, type, description);
  for (const Type type : kWideTypes) {
    for (const bool usual : {true, false}) description.add(portable_kernel(type, usual), portable::launch);
  }
  return description;
}

const CatalogOp<BoundaryCall> kSumTermsOp(describe_sum_terms);

const CatalogOp<BoundaryCall>& catalog_op(Op op) { return kOps[static_cast<size_t>(op)]; }

}  // namespace sennit::mhc
