// What comes before the products: each group's slots are listed, and each token is made ready.
#pragma once

#include "gpu/sync.cuh"
#include "ops/grouped/portable/params.h"
#include "ops/moe/portable/tokens.cuh"

namespace sennit::moe {

using grouped::portable::kThreads;

// Calls use(slot, group) for this thread's share of all slots.
template <class Use>
SENNIT_DEVICE void for_each_slot(const ExpertsParams& p, Use use) {
  for (int token = static_cast<int>(threadIdx.x); token < p.tokens; token += kThreads) {
    for (int place = 0; place < p.token_slots(); ++place)
      use(token * p.token_slots() + place, p.group_at(token, place));
  }
}

// By one block, which counts the earlier groups' slots for itself. Its own come in any order, since a row's
// bits do not depend on its place.
SENNIT_DEVICE void list_slots(const ExpertsParams& p, int own) {
  __shared__ int of_warp[kThreads / gpu::kLanes];
  __shared__ uint32_t listed;
  int earlier = 0;
  for_each_slot(p, [&](int, int group) { earlier += group != kSkipped && group < own ? 1 : 0; });
  earlier = gpu::lanes_sum(earlier);
  if (gpu::lane() == 0) of_warp[threadIdx.x / gpu::kLanes] = earlier;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  int first = 0;
  SENNIT_UNROLL
  for (const int count : of_warp) first += count;
  for_each_slot(p, [&](int slot, int group) {
    if (group == own) p.sorted[first + gpu::draw_ticket(listed)] = slot;
  });
  __syncthreads();
  if (threadIdx.x == 0) p.ends[own] = first + static_cast<int>(listed);
}

// By one block. No product will write the output of a token that has no expert here.
SENNIT_DEVICE void prepare_token(const ExpertsParams& p, int token) {
  const bool is_live = live_slots(p, token) > 0;
  const int across = ceil_div(p.hidden, kSumColumns);
  for (int i = static_cast<int>(threadIdx.x); i < across; i += kThreads)
    p.arrivals[int64_t{token} * across + i] = 0;
  SENNIT_NO_UNROLL
  for (int left = 0; left < p.hidden; left += kThreads * kRun) {
    const int column = left + static_cast<int>(threadIdx.x) * kRun;
    const int64_t first = int64_t{token} * p.hidden + column;
    const bool exists = column < p.hidden;
    if (!is_live && exists) gpu::store_run(p.out, p.out_type, first, Run{});
    if (is_live && p.cast_x.x != nullptr)
      cast_run(p.cast_x, token, column, exists ? gpu::load_run(p.cast_x.x, p.cast_x.type, first) : Run{},
               exists);
  }
}

}  // namespace sennit::moe
