// Sharing a call's work among a stream's threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/host_device.h"
#include "device/cpu/device.h"

namespace sennit::device {

// Calls task(thread, i) for each i below `count`. Tasks are claimed as threads come free, so a core that
// is slow or shared holds up little.
template <class Task>
void share(const CpuStream& stream, int threads, int64_t count, const Task& task) {
  std::atomic<int64_t> next = 0;
  stream.parallel_for(static_cast<int>(std::clamp<int64_t>(count, 1, threads)), [&](int thread) {
    for (int64_t i = next++; i < count; i = next++) task(thread, i);
  });
}

// Calls use(i) for each i below `count`, `step` of them to a task.
template <class Use>
void share_in_steps(const CpuStream& stream, int64_t count, int64_t step, const Use& use) {
  share(stream, stream.threads(), ceil_div(count, step), [&](int /*thread*/, int64_t task) {
    for (int64_t i = task * step; i < std::min(count, (task + 1) * step); ++i) use(i);
  });
}

// The largest of magnitudes given as bits, which no order of arrival changes.
class Largest {
 public:
  void offer(uint32_t bits) {
    uint32_t seen = bits_.load();
    while (seen < bits && !bits_.compare_exchange_weak(seen, bits)) {
    }
  }
  [[nodiscard]] float value() const { return bits_as<float>(bits_.load()); }

 private:
  std::atomic<uint32_t> bits_ = 0;
};

}  // namespace sennit::device
