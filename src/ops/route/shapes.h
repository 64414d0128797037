// The shape of a routing's outputs.
#pragma once

#include <sennit/moe.h>

#include "core/shape.h"

namespace sennit::route {

// All but the last dimension.
inline Sizes tokens_of(std::string_view name, std::string_view form, Sizes tensor) {
  if (tensor.rank() == 0) refuse_shape(name, form, tensor);
  const Sizes tokens = tensor.first(tensor.rank() - 1);
  if (!tokens.product().is_known_outside(0, SENNIT_MOE_MAX_TOKENS)) return tokens;
  fail(SENNIT_INVALID_VALUE, "{}: expected at most {} tokens, got shape {}", name, SENNIT_MOE_MAX_TOKENS,
       TensorShape(tensor).text());
}

inline TensorShape choices_shape(Sizes logits, int64_t top_k) {
  const Sizes tokens = tokens_of("logits", "[..., E]", logits);
  if (logits.back().is_known_outside(1, SENNIT_MOE_MAX_EXPERTS))
    refuse_shape("logits", fmt::format("[..., E] with E from 1 to {}", SENNIT_MOE_MAX_EXPERTS), logits);
  if (top_k < 1 || top_k > SENNIT_MOE_MAX_TOP_K)
    fail(SENNIT_INVALID_VALUE, "top_k: expected 1 to {}, got {}", SENNIT_MOE_MAX_TOP_K, top_k);
  return {tokens, {top_k}};
}

}  // namespace sennit::route
