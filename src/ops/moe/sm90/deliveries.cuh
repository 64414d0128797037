// The sum of a few tokens' results, inside `down`.
#pragma once

#include "ops/grouped/sm90/product.cuh"
#include "ops/moe/tokens.cuh"

namespace sennit::moe::sm90 {

using namespace grouped::sm90;

static_assert(kSumColumns == 2 * kBox && kSumColumns == kLanes * kRun);

// The block that delivers the last of a token's results, for some columns, adds them all up. It notes what it
// has delivered and settles that at its end, since each trip to memory would hold up the next tile.
class Deliveries {
 public:
  SENNIT_DEVICE static bool has_room(int rows) {
    return count() + rows <= sizeof(Shared::notes) / sizeof(uint32_t);
  }

  SENNIT_DEVICE static void note(const Tile& tile, const int32_t* slots) {
    if (const int row = own() - add_to_count(tile.rows); row >= 0 && row < tile.rows)
      own_shared().notes[own()] = slots[row] * kMostAcross + tile.across;
  }

  SENNIT_DEVICE static void settle(const ExpertsParams& p) {
    if (count() == 0) return;
    const bool has_note = own() < add_to_count(-count());
    const uint32_t note = has_note ? own_shared().notes[own()] : 0;
    const int token = divide_small(note / kMostAcross, p.token_slots());
    const int across = note % kMostAcross;
    sync_consumers();
    const uint64_t places =
        has_note ? arrive(p.arrivals[token * ceil_div(p.hidden, kSumColumns) + across]) : 0;
    __syncwarp();
    SENNIT_NO_UNROLL
    for (uint32_t lanes = gpu::lanes_voting(places != 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = gpu::lowest_bit(lanes);
      const int column = gpu::from_lane(across, lane) * kSumColumns + thread() % kLanes * kRun;
      const int finished = gpu::from_lane(token, lane);
      const uint64_t its_places = gpu::from_lane(places, lane);
      if (column < p.hidden) sum_slots<8>(p, finished, its_places, column);
    }
  }

 private:
  static constexpr uint32_t kMostAcross = kMostSize / kSumColumns;

  // Each thread has one note, and neighbours go to different warps.
  SENNIT_DEVICE static int own() { return thread() % kLanes * (kConsumers / kLanes) + thread() / kLanes; }

  // Each warp keeps it in shared memory, since no register is free during a tile.
  SENNIT_DEVICE static int32_t& counter() { return own_shared().note_counts[thread() / kLanes]; }
  SENNIT_DEVICE static int count() { return gpu::uniform(counter()); }

  // Returns the count before.
  SENNIT_DEVICE static int add_to_count(int more) {
    const int before = count();
    __syncwarp();
    if (gpu::elect_one()) counter() = before + more;
    __syncwarp();
    return before;
  }
};

}  // namespace sennit::moe::sm90
