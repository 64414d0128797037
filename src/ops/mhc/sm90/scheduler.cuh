// How the roles of one block of the tuned boundary find their work and wait for each other.
#pragma once

#include "gpu/handoff.cuh"
#include "gpu/pipeline.cuh"
#include "gpu/sync.cuh"
#include "ops/mhc/sm90/params.h"

namespace sennit::mhc::sm90 {

using gpu::kLanes;

inline constexpr int kFirstEpilogueWarp = kConsumerWarps;
inline constexpr int kProducerWarp = kFirstEpilogueWarp + kEpilogueWarps;
inline constexpr int kSinkhornWarp = kProducerWarp + 1;

// The broadcast keeps the compiler from working the address out anew, slowly, at each use.
SENNIT_DEVICE Shared& own_shared() {
  extern __shared__ __align__(128) gpu::Words memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(gpu::from_lane(gpu::shared_address(memory), 0)));
}

// Between the producer and the consumers.
SENNIT_DEVICE gpu::LoadPipeline<kMaxStages> tile_pipeline(Shared& shared) {
  return {shared.barriers.tile_loaded};
}
using TileHandoff = gpu::Handoff<kConsumerWarps + 1>;
SENNIT_DEVICE TileHandoff sums_ready(Shared& shared) { return {shared.barriers.sums_ready}; }
SENNIT_DEVICE TileHandoff unit_found(Shared& shared) { return {shared.barriers.unit_found}; }

// Between the Sinkhorn warp and the epilogue.
using TokenHandoff = gpu::Handoff<kEpilogueWarps + 1>;
SENNIT_DEVICE TokenHandoff weights_ready(Shared& shared) { return {shared.barriers.weights_ready}; }
SENNIT_DEVICE TokenHandoff token_ready(Shared& shared) { return {shared.barriers.token_ready}; }

// Within the epilogue.
SENNIT_DEVICE gpu::LoadPipeline<2> token_pipeline(Shared& shared) { return {shared.barriers.token_loaded}; }
inline constexpr int kEpilogueBarrier = 1;
SENNIT_DEVICE auto epilogue_barrier() { return gpu::NamedBarrier<kEpilogueWarps * kLanes>{kEpilogueBarrier}; }

// The last blocks come first, as they may have no work unit.
SENNIT_DEVICE uint32_t first_token() { return gridDim.x - 1 - blockIdx.x; }

SENNIT_DEVICE bool has_own_unit(const Arguments& a) { return blockIdx.x < a.work_units(); }

// The tokens in a block's slots. It starts with its own, and draws the rest by ticket. The Sinkhorn warp and
// the epilogue each keep a copy.
struct TokenQueue {
  static constexpr uint32_t kNone = INT32_MAX;

  uint32_t oldest = first_token();
  uint32_t newest;

  SENNIT_DEVICE explicit TokenQueue(const Plan& plan) : newest(oldest + (plan.slots - 1) * gridDim.x) {}

  SENNIT_DEVICE static uint32_t first_drawn(const Plan& plan) { return plan.slots * gridDim.x; }

  // Whether one may follow the newest.
  [[nodiscard]] SENNIT_DEVICE bool draws(const Arguments& a) const {
    return max(newest, first_drawn(a.plan)) < a.call.tokens;
  }

  // Whether the oldest is surely the block's last.
  [[nodiscard]] SENNIT_DEVICE bool ends(const Arguments& a) const {
    return a.plan.slots == 1 ? !draws(a) : newest >= a.call.tokens;
  }

  SENNIT_DEVICE void advance(const Plan& plan, uint32_t next) {
    oldest = plan.slots == 1 ? next : newest;
    newest = next;
  }
};

// For the whole block.
template <bool kSolo = false>
SENNIT_DEVICE void init(const Plan& plan, Shared& shared) {
  if (threadIdx.x == 0) {
    Barriers& all = shared.barriers;
    tile_pipeline(shared).init();
    token_pipeline(shared).init();
    gpu::barrier_init(all.sums_free, kLanes);
    gpu::barrier_init(all.head_start_over, kLanes);
    gpu::barrier_init(all.fn_loaded, kConsumerWarps * kLanes);
    sums_ready(shared).init();
    unit_found(shared).init();
    weights_ready(shared).init();
    token_ready(shared).init();
    if (kSolo) gpu::barrier_init(all.norm_weight_loaded, kLanes);
    shared.mailbox.newest_token = TokenQueue(plan).newest;
    gpu::fence_for_tma();
  }
  __syncthreads();
}

// One slice of every groups-th tile. Neighbouring blocks get the same slice, and so share loads of fn.
struct WorkUnit {
  uint32_t index;
  int slice;
  uint32_t first_tile;

  SENNIT_DEVICE WorkUnit(const Plan& plan, uint32_t number)
      : index(number), slice(static_cast<int>(number / plan.groups)), first_tile(number % plan.groups) {}

  [[nodiscard]] SENNIT_DEVICE bool is_first() const { return index == blockIdx.x; }
};

// Runs body(unit) for this block's own work units, and then for any that others have left. The consumers
// and the producer call it together, and the producer's find() puts those in the mailbox.
template <class Find, class Body>
SENNIT_DEVICE void for_each_unit(const Arguments& a, Shared& shared, Find find, Body body) {
  for (uint32_t own = blockIdx.x;; own += gridDim.x) {
    uint32_t unit = own;
    if (own >= a.work_units()) {
      find();
      unit_found(shared).sync();
      unit = shared.mailbox.unit;
      if (unit == a.work_units()) return;
    }
    body(WorkUnit(a.plan, unit));
  }
}

// Keeps a work unit from running so far ahead that its inputs leave L2 before the epilogue fetches them. It
// goes by its own block's newest token, which costs no trip to L2. That is only for speed, so it gives way to
// an epilogue that does not move: it may be waiting for a unit that nobody has yet. For a whole warp.
class Throttle {
 public:
  SENNIT_DEVICE Throttle(const Plan& plan, Mailbox& mailbox) : plan_(plan), mailbox_(mailbox) {}

  // For a work unit that is late already.
  SENNIT_DEVICE void waive() { newest_ = TokenQueue::kNone; }

  SENNIT_DEVICE static void tell(Mailbox& mailbox, uint32_t newest) {
    if (gpu::lane() == 0) atomicMax(&mailbox.newest_token, newest);
  }

  [[nodiscard]] SENNIT_DEVICE bool allows(uint32_t tile) {
    if (within_lead(tile)) return true;
    newest_ = look();
    return within_lead(tile) || newest_ == stuck_at_;
  }

  SENNIT_DEVICE void hold_back(uint32_t tile) {
    SENNIT_NO_UNROLL
    for (int naps = 0; !allows(tile); ++naps) {
      if (naps == kMaxNaps) return void(stuck_at_ = newest_);
      __nanosleep(kNapNanoseconds);
    }
  }

  // Whether the block's first token gets its sums in good time.
  [[nodiscard]] SENNIT_DEVICE bool epilogue_moves() const {
    SENNIT_NO_UNROLL
    for (int naps = 0; naps < kMaxNaps; ++naps) {
      if (look() != TokenQueue(plan_).newest) return true;
      __nanosleep(kNapNanoseconds);
    }
    return false;
  }

 private:
  static constexpr int kNapNanoseconds = 100;
  static constexpr int kMaxNaps = 256;

  SENNIT_DEVICE bool within_lead(uint32_t tile) const { return tile * kTileTokens <= newest_ + plan_.lead; }

  SENNIT_DEVICE uint32_t look() const {
    return gpu::from_lane(gpu::lane() == 0 ? atomicMax(&mailbox_.newest_token, 0) : 0, 0);
  }

  const Plan& plan_;
  Mailbox& mailbox_;
  uint32_t newest_ = 0;
  uint32_t stuck_at_ = UINT32_MAX;
};

}  // namespace sennit::mhc::sm90
