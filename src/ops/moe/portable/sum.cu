// The sum of each token's results, where `down` leaves it to a launch of its own. A block has one token.
#include "gpu/pdl.cuh"
#include "ops/moe/portable/params.h"
#include "ops/moe/tokens.cuh"

namespace sennit::moe::portable {

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_sum(const __grid_constant__ ExpertsParams given) {
  const ExpertsParams& p = gpu::in_place(given);
  const int token = static_cast<int>(blockIdx.x);
  gpu::pdl_sync_if_supported();
  const uint64_t places = places_of(p.arrivals[int64_t{token} * ceil_div(p.hidden, kSumColumns)]);
  if (places == 0) return;
  SENNIT_NO_UNROLL
  for (int column = static_cast<int>(threadIdx.x) * kRun; column < p.hidden; column += kThreads * kRun)
    sum_slots<4>(p, token, places, column);
}

}  // namespace sennit::moe::portable
