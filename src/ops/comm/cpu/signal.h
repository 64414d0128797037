// A count in shared memory that one rank raises and others wait for. Zeroed memory is a valid one.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>

namespace sennit::comm {

class Signal {
 public:
  using Clock = std::chrono::steady_clock;

  // Sequentially consistent, so that either this sees a sleeper or the sleeper sees the count.
  void raise_to(uint32_t count) {
    count_.store(count);
    if (sleepers_.load() != 0) futex(FUTEX_WAKE, INT32_MAX, nullptr);
  }

  [[nodiscard]] bool reached(uint32_t count) const { return is_past(count_.load(), count); }

  // Returns when the count is reached, or else within a few milliseconds. It spins and then sleeps, and never
  // yields: on a busy core that would cost a whole time slice.
  void wait_briefly(uint32_t count, Clock::time_point awake_until) {
    constexpr timespec kNap{0, 10'000'000};
    while (!reached(count) && Clock::now() < awake_until) {
    }
    if (reached(count)) return;
    ++sleepers_;
    if (const uint32_t seen = count_.load(); !is_past(seen, count)) futex(FUTEX_WAIT, seen, &kNap);
    --sleepers_;
  }

 private:
  static bool is_past(uint32_t seen, uint32_t count) { return static_cast<int32_t>(seen - count) >= 0; }

  // std::atomic's own wait has no timeout, and does not cross processes.
  void futex(int operation, uint32_t value, const timespec* timeout) {
    syscall(SYS_futex, &count_, operation, value, timeout, nullptr, 0);
  }

  std::atomic<uint32_t> count_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace sennit::comm
