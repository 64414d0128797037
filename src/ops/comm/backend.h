// What a communicator asks of the CPU or a GPU. It makes one call at a time, `report` aside.
#pragma once

#include <optional>

#include "device/sharing.h"
#include "ops/comm/check.h"
#include "ops/comm/handle.h"
#include "ops/comm/sharded.h"

namespace sennit::comm {

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual device::Sharing& sharing() = 0;

  // Of the zeroed memory that each rank shares with the others.
  [[nodiscard]] virtual size_t window_bytes() const = 0;
  virtual void open(const Handle& own, const device::Memory& window) = 0;

  // Throws SENNIT_UNSUPPORTED if a window is out of reach.
  virtual std::vector<device::Memory> connect(std::span<const Handle> ranks) = 0;
  virtual void set_region(int owner, uint32_t slot, const Region& region) = 0;

  // Each either throws with nothing published, or takes its turn. A fault then shows in `report`.
  virtual void run(const Call& call) = 0;
  virtual void post_pre(const Call& call, mhc::CheckedCall& boundary, const sennit_mhc_args& args) = 0;
  virtual void post_pre_sharded(ShardedBoundary& boundary, const sennit_mhc_args& args) = 0;

  // Counts calls that did not run, in their place on the stream. `skip_unordered` has no stream: it fails the
  // communicator if a replay could come before the next call, and else leaves the count to that call.
  virtual void skip(void* stream) = 0;
  virtual void skip_unordered() = 0;

  // Fills `out` with NaNs if the communicator has failed by then.
  virtual void spoil(void* stream, std::span<uint8_t> out) = 0;

  // Whether a graph holds one of its calls, and whether another has yet to finish.
  [[nodiscard]] virtual bool is_captured() const = 0;
  virtual bool is_running() = 0;

  virtual Report& report() = 0;
};

std::unique_ptr<Backend> make_cpu_backend(const sennit_comm_config& config);
std::unique_ptr<Backend> make_gpu_backend(const sennit_comm_config& config);

// A staging buffer's size, which keeps the next one aligned.
inline size_t buffer_bytes(const sennit_comm_config& config) {
  return round_up<size_t>(config.max_bytes, 256);
}

// Maps each rank's window, and puts their addresses in `addresses`.
template <class Window>
std::vector<device::Memory> open_windows(std::span<const Handle> ranks, device::Sharing& sharing,
                                         Window** addresses) {
  std::vector<device::Memory> windows;
  for (const Handle& rank : ranks)
    *addresses++ = reinterpret_cast<Window*>(windows.emplace_back(open_memory(rank, sharing)).get());
  return windows;
}

// In one shot, peers would read a registered x while its owner overwrites it.
inline Source source_for(const Call& call, Algorithm algorithm) {
  const bool lends = algorithm == Algorithm::kPullTwoShot ||
                     (algorithm == Algorithm::kPullOneShot && call.operands.whole != call.operands.own.data);
  return lends ? call.source : Source{};
}

}  // namespace sennit::comm
