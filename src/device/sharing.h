// Memory that other processes and devices can map, on the host or a GPU.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "device/device.h"

namespace sennit::device {

using Memory = std::shared_ptr<uint8_t>;
using MemoryHandle = std::array<uint8_t, 64>;

// What another process of the same user, on the same machine, needs to map an address.
struct Exported {
  MemoryHandle handle;
  uint64_t offset;
};

// What cannot be shared or reached is a SENNIT_UNSUPPORTED.
class Sharing {
 public:
  Sharing() = default;
  Sharing(const Sharing&) = delete;
  Sharing& operator=(const Sharing&) = delete;
  virtual ~Sharing() = default;

  // Zeroed. Nothing of it outlives the processes that hold it.
  virtual Memory allocate(size_t bytes) = 0;

  // Of what `allocate` gave, or the caller's own memory, which on the host is the start of the file `fd`.
  virtual Exported export_memory(const uint8_t* data, size_t bytes, int fd) = 0;
  virtual Memory import_memory(const Exported& exported, size_t bytes) = 0;

  // Lets this device use the addresses of another in this process.
  virtual void reach(DLDevice peer) = 0;

  // Differs between allocations that have had the same address. 0 where that cannot be known.
  virtual uint64_t allocation_id(const void* data) = 0;
};

class GpuSharing : public Sharing {
 public:
  // Zeroed host memory that kernels can write.
  virtual Memory allocate_on_host(size_t bytes) = 0;

  // These two have finished when they return, and wait for no stream of the caller's.
  virtual void write(void* to, std::span<const std::byte> bytes) = 0;
  virtual void on_side_stream(const std::function<void(void* stream)>& work) = 0;

  // Loads a kernel now. A first launch would, and may then wait for a kernel that is waiting for it.
  virtual void preload(Kernel kernel) = 0;

  [[nodiscard]] virtual bool has_programmatic_launch() const = 0;

  // Orders what is launched between the two after what was launched between the last two, across streams.
  // Captured launches are left to their graph.
  virtual void begin_ordered(void* stream) = 0;
  virtual void end_ordered(void* stream) = 0;

  // Whether a graph still holds one of those launches, and whether any of the others has yet to finish.
  [[nodiscard]] virtual bool is_captured() const = 0;
  virtual bool is_running() = 0;
};

std::unique_ptr<Sharing> open_host_sharing();
std::unique_ptr<GpuSharing> open_gpu_sharing(DLDevice device);

}  // namespace sennit::device
