// The shapes of the experts' results.
#pragma once

#include "ops/route/shapes.h"

namespace sennit::moe {

inline TensorShape result_shape(Sizes x) { return {route::tokens_of("x", "[..., H]", x), {x.back()}}; }

struct TermsShapes {
  TensorShape values, shares;
};

inline TermsShapes terms_shapes(Sizes x, Sizes ids, bool has_shared) {
  const Sizes tokens = route::tokens_of("x", "[..., H]", x);
  if (ids.rank() == 0 || ids.back().is_known_outside(0, SENNIT_MOE_MAX_TOP_K))
    refuse_shape("ids", fmt::format("[..., k] with k at most {}", SENNIT_MOE_MAX_TOP_K), ids);
  const Size slots = ids.back() + (has_shared ? 1 : 0);
  return {{tokens, {slots, x.back()}}, {tokens, {slots}}};
}

}  // namespace sennit::moe
