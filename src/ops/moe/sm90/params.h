// What the experts' Hopper kernel is told.
#pragma once

#include "ops/grouped/sm90/params.h"
#include "ops/moe/params.h"

namespace sennit::moe::sm90 {

struct Arguments {
  grouped::sm90::Product product;  // its second layer is the shared expert
  ProductCall call;
  Divisor token_slots;
};

}  // namespace sennit::moe::sm90
