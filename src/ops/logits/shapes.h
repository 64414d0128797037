// The shape of a router's logits.
#pragma once

#include "ops/logits/params.h"
#include "ops/route/shapes.h"

namespace sennit::logits {

inline TensorShape logits_shape(Sizes x, Sizes weight) {
  const Sizes tokens = route::tokens_of("x", "[..., H]", x);
  if (weight.rank() != 2 || weight[0].is_known_outside(1, kMostExperts))
    refuse_shape("weight", fmt::format("[E, H] with E from 1 to {}", kMostExperts), weight);
  return {tokens, {weight[0]}};
}

}  // namespace sennit::logits
