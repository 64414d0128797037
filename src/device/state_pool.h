// Hands out barrier states so that launches which can overlap never share one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "device/device.h"

namespace sennit::device {

class StatePool {
 public:
  // What the pool asks of its GPU.
  class Gpu {
   public:
    virtual ~Gpu() = default;
    virtual std::byte* allocate_states(size_t bytes) = 0;  // zeroed, and never freed
    virtual void overwrite(std::span<void* const> states, std::span<const std::byte> bytes) = 0;
    virtual std::shared_ptr<void> make_event() = 0;
    virtual void record(void* event, void* stream) = 0;
    virtual bool has_passed(void* event) = 0;
  };

  // No driver tells when a stream is destroyed. So only this many keep a state for good, which is twice
  // PyTorch's pools. Later ones borrow theirs, and pay for an event after each launch.
  static constexpr size_t kLastingStreams = 256;

  static constexpr int kBatch = (2 << 20) / kBarrierStateBytes;  // the driver maps 2 MiB at a time

  explicit StatePool(Gpu& gpu) : gpu_(gpu) {}

  // For one launch on the stream with that id. Hold it until the launch has been made.
  std::shared_ptr<void> for_stream(void* stream, uint64_t id);

  // It returns to the pool with its last owner, which makes no driver call.
  std::shared_ptr<void> for_graph();

 private:
  struct Loan {
    void* state;
    std::shared_ptr<void> last_launch;  // an event
    uint64_t stream;
    int launching = 0;
  };

  Loan& loan_for(uint64_t id);
  void end_launch(Loan& loan, void* stream) noexcept;
  void* take();
  void refill();

  Gpu& gpu_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, void*> lasting_;
  std::list<Loan> loans_;  // the least recently lent first
  std::vector<void*> clean_;
  size_t made_ = 0;
  uint64_t renewals_ = 0;
  std::mutex returned_mutex_;  // never held across a driver call, since the driver's own thread takes it
  std::vector<void*> returned_;
};

}  // namespace sennit::device
