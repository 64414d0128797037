// Running sums, by a warp.
#pragma once

#include "gpu/lanes.cuh"

namespace sennit::gpu {

// Of this lane's value and those before it.
SENNIT_DEVICE int prefix_sum(int value, int lane) {
  SENNIT_UNROLL
  for (int step = 1; step < kLanes; step *= 2) {
    const int earlier = from_lane(value, max(lane - step, 0));
    if (lane >= step) value += earlier;
  }
  return value;
}

// Calls use(i, the sum of the values before i, the same with its own). It may overwrite what value(i) read.
template <class Value, class Use>
SENNIT_DEVICE void scan(int count, Value value, Use use) {
  const int each = ceil_div(count, kLanes) | 1;  // so that lanes meet in no bank
  const int first = lane() * each;
  const int end = min(first + each, count);
  int own = 0;
  SENNIT_UNROLL_BY(3)
  for (int i = first; i < end; ++i) own += value(i);
  int sum = prefix_sum(own, lane()) - own;
  SENNIT_UNROLL_BY(3)
  for (int i = first; i < end; ++i) {
    const int before = sum;
    sum += value(i);
    use(i, before, sum);
  }
}

}  // namespace sennit::gpu
