// Every mHC op for any shape and any GPU, in one launch.
//
// T is cut into groups of a few tiles, and H into slices of one or two panels. Persistent blocks draw tasks:
//
//   mix       one slice of one group: stores the new residual, and that slice's sums in the workspace.
//   collapse  a few tokens: awaits their group's slices, and reads their residual back, mostly from L2.
//             Then it works out their other mixes.
//   Sinkhorn  that last part alone, which a small batch gives to blocks that would be idle.
//
// Why it cannot hang: a task waits only for tasks with earlier tickets, and a block does its tasks in the
// order of theirs. So the earliest unfinished task is always running, and one block alone could do them all.
//
// A sum is added by share and then by panel. Neither depends on T, the token's row, the SM count or the form.
#pragma once

#include "ops/mhc/portable/collapse.cuh"
#include "ops/mhc/portable/mixer.cuh"
#include "ops/mhc/portable/queue.cuh"
#include "ops/mhc/portable/sinkhorn.cuh"

namespace sennit::mhc::portable {

// Runs while the previous kernel ends. It matters to small batches, whose few blocks would wait for DRAM.
SENNIT_DEVICE void prefetch_weights(const Params& p) {
  constexpr int kLineBytes = 128;
  constexpr int kMostLines = 4;  // for a thread
  if (p.fn == nullptr) return;
  const auto prefetch = [](const void* data, uint32_t bytes, uint32_t line) {
    if (line * kLineBytes < bytes) gpu::prefetch_line(static_cast<const char*>(data) + line * kLineBytes);
  };
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t fn_bytes = uint32_t{sizeof(float)} * p.outputs * p.streams * p.hidden;
  SENNIT_UNROLL
  for (int i = 0; i < kMostLines; ++i) prefetch(p.fn, fn_bytes, thread + i * gridDim.x * kThreads);
  if (p.norm_weight != nullptr)
    prefetch(p.norm_weight, p.hidden * (p.norm_type == Type::kFloat32 ? 4 : 2), thread);
  prefetch(p.base, p.outputs * sizeof(float), thread);
  prefetch(p.scale, sizeof(float), thread);
}

template <class F>
SENNIT_DEVICE void mix(const Arguments& a, Queue& queue, Shared& shared) {
  const Task task = queue.task();
  const Group group(a, task.group, F::streams(a.call));
  if constexpr (F::kUsual) mix_slice<UsualMixer<F>, F>(a, group, static_cast<int>(task.index), shared);
  if constexpr (!F::kUsual) mix_slice<AnyMixer<F>, F>(a, group, static_cast<int>(task.index), shared);
  queue.request(gpu::afresh(a));
  if (gpu::afresh(a).call.fn != nullptr) Queue::publish_slice(gpu::afresh(a), queue.task().group);
}

// What a kernel does with a run of tokens whose y the block has just stored.
struct KeepTokens {
  SENNIT_DEVICE void operator()(int /*first*/, int /*tokens*/) const {}
};

template <class F, class AfterCollapse>
SENNIT_DEVICE void finish(const Arguments& a, Queue& queue, Shared& shared, AfterCollapse after_collapse) {
  const Task task = queue.task();
  const Group group(a, task.group, F::streams(a.call));
  const int first = group.first + static_cast<int>(task.index) * a.schedule.run_tokens;
  const int tokens = min(a.schedule.run_tokens, group.first + group.tokens - first);
  if (tokens <= 0) return queue.request(a);  // the last group may be short
  const auto each_token = [&](auto body) {
    SENNIT_NO_UNROLL
    for (int slot = gpu::uniform(thread() / kLanes); slot < tokens; slot += kWarps) {
      const int own = gpu::afresh(slot);
      body(TokenMixes<F>(gpu::afresh(a).call, first + own, shared.mixes[own]));
    }
  };

  const bool valid = queue.await_slices(a, task.group);
  each_token(
      [&](const TokenMixes<F>& token) { token.weigh(group, static_cast<int>(a.schedule.slices), valid); });
  __syncthreads();
  const int team_threads = a.schedule.team_threads;
  const int shift = gpu::lowest_bit(team_threads);
  SENNIT_NO_UNROLL
  for (int slot = 0; slot < tokens && task.job == Job::kCollapse; slot += kThreads >> shift)
    Collapse<F>(gpu::afresh(a).call, team_threads, first, slot + (thread() >> shift), tokens, shared).run();
  if (task.job == Job::kCollapse) after_collapse(first, tokens);
  queue.request(gpu::afresh(a));
  if (queue.task().job == Job::kSinkhorn || gpu::afresh(a).schedule.sinkhorns == 0)
    each_token([](const TokenMixes<F>& token) { token.write(); });
}

// From the queue's current task on.
template <class F, class AfterCollapse = KeepTokens>
SENNIT_DEVICE void run_tasks(const Arguments& a, Queue& queue, Shared& shared,
                             AfterCollapse after_collapse = {}) {
  for (Job job = queue.task().job; job != Job::kNone; job = queue.task().job) {
    job == Job::kMix ? mix<F>(gpu::afresh(a), queue, shared)
                     : finish<F>(gpu::afresh(a), queue, shared, after_collapse);
    queue.advance(gpu::afresh(a));
  }
  queue.retire(gpu::afresh(a));
}

}  // namespace sennit::mhc::portable
