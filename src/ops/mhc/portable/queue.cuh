// How a block of the portable boundary draws its tasks and waits for those of others.
#pragma once

#include "gpu/wait.cuh"
#include "ops/mhc/portable/rows.cuh"

namespace sennit::mhc::portable {

// The whole block calls each function together.
class Queue {
 public:
  // Requests the first task.
  SENNIT_DEVICE Queue(const Arguments& a, Shared& shared) : shared_(shared) {
    if (thread() == 0) shared_.timed_out = 0;
    drawn_ = thread() == 0 && a.state != nullptr ? gpu::draw_ticket(a.state->ticket) : blockIdx.x;
  }

  [[nodiscard]] SENNIT_DEVICE Task task() const {
    const Task task = shared_.task;
    return {static_cast<Job>(gpu::uniform(static_cast<uint32_t>(task.job))), gpu::uniform(task.group),
            gpu::uniform(task.index), task.ticket};
  }

  // Starts the trip to L2 that `advance` ends. After it the task may not wait.
  SENNIT_DEVICE void request(const Arguments& a) {
    drawn_ = 0;
    if (thread() != 0) return;
    drawn_ = a.state != nullptr ? gpu::draw_ticket(a.state->ticket) : shared_.task.ticket + a.schedule.blocks;
  }

  // Ends a task with a barrier, and moves on to the next.
  SENNIT_DEVICE void advance(const Arguments& a) {
    __syncthreads();
    if (thread() == 0) shared_.task = a.schedule.task(drawn_);
    __syncthreads();
  }

  // Acquires what was counted. False after a timeout, and from then on. A barrier lies between two calls.
  SENNIT_DEVICE bool await(const Arguments& a, uint32_t& counter, uint32_t count) {
    if (thread() == 0) {
      if (shared_.timed_out == 0 && !reaches(a, counter, count)) shared_.timed_out = 1;
      gpu::acquire_fence();
    }
    __syncthreads();
    return shared_.timed_out == 0;
  }

  SENNIT_DEVICE bool await_slices(const Arguments& a, uint32_t group) {
    return await(a, a.state->slices[group % kCounters], (group / kCounters + 1) * a.schedule.slices);
  }

  // A timeout here makes every later wait fail. A block with no task must keep off the state.
  SENNIT_DEVICE void await_inputs(const Arguments& a) {
    if (task().job != Job::kNone) await(a, a.state->inputs, a.schedule.inputs);
    __syncthreads();
  }

  // Thread 0 draws and polls, so another warp bears the fence.
  SENNIT_DEVICE static void publish_input(const Arguments& a) {
    __syncthreads();
    if (thread() == kPublisher) gpu::count_and_release(a.state->inputs);
    gpu::sync_lanes();
  }

  // A slice must not be counted for an earlier group that shares the counter.
  SENNIT_DEVICE static void publish_slice(const Arguments& a, uint32_t group) {
    __syncthreads();
    uint32_t& counter = a.state->slices[group % kCounters];
    const uint32_t earlier = group / kCounters * a.schedule.slices;
    if (thread() == kPublisher && (earlier == 0 || reaches(a, counter, earlier)))
      gpu::count_and_release(counter);
    gpu::sync_lanes();
  }

  // Each block draws one ticket past the end, and does so after its last wait. All counts are waited for.
  // So the block with the very last ticket is alone with the state, and readies it for the next launch.
  SENNIT_DEVICE void retire(const Arguments& a) const {
    static_assert(kCounters == kThreads);
    if (a.state == nullptr || task().index != a.schedule.blocks - 1) return;
    a.state->slices[thread()] = 0;
    if (thread() == 0) a.state->ticket = a.state->inputs = 0;
  }

 private:
  static constexpr int kPublisher = kThreads - 1;

  // What is awaited is a few running tasks, so a plain timeout serves.
  struct Limit : gpu::WaitLimit {
    const Arguments& a;

    SENNIT_DEVICE uint64_t timeout_ns() const { return a.timeout_ns; }
    SENNIT_DEVICE void report() const { gpu::report_timeout(a.timeout_flag); }
  };

  SENNIT_DEVICE static bool reaches(const Arguments& a, uint32_t& counter, uint32_t count) {
    return gpu::BoundedWait<Limit>().until(
        {.a = a}, [&] { return static_cast<int32_t>(gpu::poll(counter) - count) >= 0; });
  }

  Shared& shared_;
  uint32_t drawn_;
};

}  // namespace sennit::mhc::portable
