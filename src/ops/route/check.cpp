#include "ops/route/check.h"

#include "core/option.h"
#include "core/tensor.h"
#include "ops/route/shapes.h"

namespace sennit::route {
namespace {

static_assert(kMostExperts == SENNIT_MOE_MAX_EXPERTS && kMostTopK == SENNIT_MOE_MAX_TOP_K);
static_assert(Scoring{SENNIT_MOE_SIGMOID} == Scoring::kSigmoid &&
              Scoring{SENNIT_MOE_SOFTMAX} == Scoring::kSoftmax);

constexpr Option kScoring{.name = "scoring", .fallback = 0, .least = 0, .most = SENNIT_MOE_SOFTMAX};
constexpr Option kNormalize{.name = "normalize", .fallback = 1, .least = 0, .most = 1};
constexpr Option kScaling{.name = "scaling", .fallback = 1};

const uint8_t* check_padding(const DLTensor& tensor, Sizes logits, Footprint& footprint) {
  const Argument padding("padding", &tensor);
  const DLDataType type = tensor.dtype;
  if (type.code != kDLBool || type.bits != 8 || type.lanes != 1)
    fail(SENNIT_INVALID_TYPE, "padding: expected bool, got {}", dlpack_type_name(type));
  padding.expect_shape(logits.first(logits.rank() - 1));
  return static_cast<const uint8_t*>(footprint.read(padding));
}

}  // namespace

CheckedRoute check_route(const sennit_moe_route_args& args) {
  const Argument logits("logits", args.logits);
  const TensorShape choices = choices_shape(logits.sizes(), args.top_k);
  Footprint footprint(logits, logits.elements() == 0);
  RouteParams p{};
  p.experts = static_cast<int32_t>(logits.shape().back());
  p.tokens = static_cast<int32_t>(logits.elements() / p.experts);
  p.top_k = static_cast<int32_t>(args.top_k);
  p.logit_type = logits.expect_type(kWideTypes);
  p.logits = footprint.read(logits);
  p.scoring = Scoring{kScoring.checked(args.scoring)};
  p.normalize = kNormalize.checked(args.normalize);
  p.scaling = kScaling.checked(args.scaling);

  if (args.bias != nullptr) {
    const Argument bias("bias", args.bias);
    p.bias_type = bias.expect_type(kWideTypes);
    bias.expect_shape({{}, {p.experts}});
    p.bias = footprint.read(bias);
  }
  if (args.padding != nullptr) p.padding = check_padding(*args.padding, logits.sizes(), footprint);
  const Argument ids("ids", args.ids);
  if (args.given_ids != nullptr) {
    const Argument given("given_ids", args.given_ids);
    p.given.type = given.expect_type(kIdTypes);
    given.expect_shape(choices);
    p.given.data = footprint.read(given);
    ids.expect_type({p.given.type});
  } else if (p.top_k > p.experts) {
    fail(SENNIT_INVALID_VALUE, "top_k: expected at most the {} experts, got {}", p.experts, p.top_k);
  }
  p.ids.type = ids.expect_type(kIdTypes);
  ids.expect_shape(choices);
  p.ids.data = footprint.write(ids);

  const Argument shares("shares", args.shares);
  shares.expect_type({Type::kFloat32});
  shares.expect_shape(choices);
  p.shares = static_cast<float*>(footprint.write(shares));
  return {footprint.device(), p};
}

}  // namespace sennit::route
