#include "ops/logits/check.h"

#include "core/tensor.h"
#include "ops/logits/shapes.h"

namespace sennit::logits {

CheckedLogits check_logits(const sennit_moe_logits_args& args) {
  constexpr size_t kAlignment = kRun * sizeof(uint16_t);
  const Argument x("x", args.x);
  const Argument weight("weight", args.weight);
  const Argument out("out", args.out);
  const TensorShape shape = logits_shape(x.sizes(), weight.sizes());
  const int64_t hidden = x.shape().back();
  if (hidden < kRun || hidden > kMostHidden || hidden % kRun != 0)
    refuse_shape("x", fmt::format("[..., H] with H a multiple of {}, up to {}", kRun, kMostHidden),
                 x.sizes());
  x.expect_type({Type::kBFloat16});
  weight.expect_type({Type::kBFloat16});
  weight.expect_shape({{}, {weight.shape().front(), hidden}});
  out.expect_type({Type::kFloat32});
  out.expect_shape(shape);

  Footprint footprint(x, x.elements() == 0);
  const LogitsParams p{.x = static_cast<const uint16_t*>(footprint.read(x, kAlignment)),
                       .weight = static_cast<const uint16_t*>(footprint.read(weight, kAlignment)),
                       .out = static_cast<float*>(footprint.write(out)),
                       .tokens = static_cast<int32_t>(x.elements() / hidden),
                       .hidden = static_cast<int32_t>(hidden),
                       .experts = static_cast<int32_t>(weight.shape().front())};
  return {footprint.device(), p};
}

}  // namespace sennit::logits
