// The experts' weights, checked.
#pragma once

#include "core/tensor.h"
#include "ops/moe/params.h"

namespace sennit::moe {

struct WeightArguments {
  Argument gate_up;
  Argument gate_up_scale;
  Argument down;
  Argument down_scale;
};

struct CheckedWeights {
  Weights weights;
  int32_t experts;
  int32_t hidden;
};

CheckedWeights check_weights(const WeightArguments& given, Footprint& footprint);

}  // namespace sennit::moe
