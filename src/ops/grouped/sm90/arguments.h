// What the Hopper kernel of grouped_mm is told.
#pragma once

#include "ops/grouped/sm90/params.h"

namespace sennit::grouped::sm90 {

struct Arguments {
  Product product;  // its second layer has the rows after the last group, and no K
  GroupedParams call;
};

}  // namespace sennit::grouped::sm90
