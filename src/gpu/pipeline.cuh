// The pipeline between producer and consumer warps, on sm_90: a ring of stages in shared memory. The kernel
// owns the stages' bytes and their barriers, and these types are views of the barriers.
#pragma once

#include "gpu/tma.cuh"

namespace sennit::gpu {

// A position in a ring. Each role keeps its own.
template <int kStages>
struct RingCursor {
  uint32_t index = 0;
  uint32_t parity = 0;

  SENNIT_DEVICE void advance() {
    if (++index == kStages) index = 0, parity ^= 1;
  }

  // By at most kStages.
  SENNIT_DEVICE void advance(uint32_t count) {
    index += count;
    if (index >= kStages) index -= kStages, parity ^= 1;
  }
};

// The way from the producer to the consumers. It serves alone where they hand the producer a result for each
// stage, since that frees the stage too.
template <int kStages>
struct LoadPipeline {
  using Cursor = RingCursor<kStages>;

  uint64_t (&full)[kStages];

  // By one thread, before publish_barriers or a __syncthreads.
  SENNIT_DEVICE void init() const {
    for (uint64_t& barrier : full) barrier_init(barrier, 1);
  }

  // A producer arrives in one of these two ways. The first returns the barrier to give its TMA loads.
  SENNIT_DEVICE uint64_t& expect(uint32_t stage, uint32_t bytes) const {
    barrier_expect(full[stage], bytes);
    return full[stage];
  }
  SENNIT_DEVICE void commit(uint32_t stage) const { barrier_arrive(full[stage]); }

  SENNIT_DEVICE void wait(Cursor at) const { barrier_wait(full[at.index], at.parity); }
  SENNIT_DEVICE bool is_full(Cursor at) const {
    return cuda::ptx::mbarrier_test_wait_parity(&full[at.index], at.parity);
  }
};

template <int kStages>
struct Pipeline : LoadPipeline<kStages> {
  using Cursor = RingCursor<kStages>;

  uint64_t (&empty)[kStages];

  // By one thread, with the arrivals that fill a stage and that free it. Lanes would only take turns.
  SENNIT_DEVICE void init(uint32_t producers, uint32_t consumers) const {
    SENNIT_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      barrier_init(this->full[stage], producers);
      barrier_init(empty[stage], consumers);
    }
  }

  SENNIT_DEVICE void acquire(Cursor at) const { barrier_wait(empty[at.index], at.parity ^ 1); }

  // Runs fill(step, stage) for each of these steps, as the consumers free the stage.
  template <class Fill>
  SENNIT_DEVICE void produce(int first, int end, Cursor& at, Fill fill) const {
    SENNIT_NO_UNROLL
    for (int step = first; step < end; ++step, at.advance()) {
      acquire(at);
      fill(step, at.index);
    }
  }

  SENNIT_DEVICE void release(uint32_t stage) const { barrier_arrive(empty[stage]); }
  // For a stage that another block of the cluster fills too.
  SENNIT_DEVICE void release_in_block(uint32_t stage, uint32_t rank) const {
    barrier_arrive_in_block(empty[stage], rank);
  }
};

}  // namespace sennit::gpu
