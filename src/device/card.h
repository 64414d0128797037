// A GPU behind a vendor's driver. Drivers supply the plain calls, and what is built from them is written
// once.
#pragma once

#include <atomic>
#include <functional>

#include "device/partitioner.h"
#include "device/sharing.h"
#include "device/state_pool.h"

namespace sennit::device {

enum class Place {
  kDevice,  // for this GPU's kernels alone
  kPeers,   // on this GPU, where other GPUs write while its kernels poll
  kHost,    // where the host reads what running kernels write, at the same address
};

class Card : public Device, public StatePool::Gpu {
 public:
  struct StreamState {
    void* graph;  // being captured, or null
    uint64_t
        id;  // outside a capture. A handle can be reused while a destroyed stream's work runs, and this not.
  };

  explicit Card(DLDevice where) : where_(where) {}

  std::shared_ptr<void> barrier_state(void* stream) final;
  uint32_t* timeout_flag() final;
  void check() final;

  // These have finished when they return, and wait for no stream of the caller's.
  std::byte* allocate_zeroed(size_t bytes, Place place);
  std::byte* allocate_states(size_t bytes) final { return allocate_zeroed(bytes, Place::kDevice); }
  void overwrite(std::span<void* const> places, std::span<const std::byte> bytes) final;
  void on_side_stream(const std::function<void(void* stream)>& work);

  // `release` runs within `aside`, and may run during a capture or while the driver shuts down.
  Memory owned(void* address, std::function<void()> release);
  std::shared_ptr<void> make_event() final;

  // The graph keeps `held` until it and all its instances are destroyed and have finished. It may then drop
  // it on a thread that can make no driver call.
  virtual void give_to_graph(void* graph, std::shared_ptr<void> held) = 0;

  [[nodiscard]] virtual bool has_programmatic_launch() const = 0;
  virtual std::unique_ptr<Partitioner> open_partitioner() = 0;

  virtual StreamState inspect(void* stream) = 0;
  virtual void wait(void* stream, void* event) = 0;
  virtual uint64_t allocation_id(const void* data) = 0;

  // Runs `work` with this GPU current, where its calls neither join nor break a capture on any thread.
  virtual void aside(const std::function<void()>& work) = 0;

  // The rest are called within `aside`.
  virtual void* allocate(size_t bytes, Place place) = 0;
  virtual void release(void* memory, Place place) noexcept = 0;
  virtual void preload(Kernel kernel) = 0;
  virtual void enable_peer(int index) = 0;
  virtual std::span<const uint8_t> allocation_of(const void* data) = 0;
  virtual MemoryHandle export_allocation(const void* base) = 0;
  virtual void* import_allocation(const MemoryHandle& handle) = 0;  // the driver counts a handle's openings
  virtual void close_import(void* base) noexcept = 0;

 protected:
  [[nodiscard]] int index() const { return where_.device_id; }

  static void drop_held(void* held) { delete static_cast<std::shared_ptr<void>*>(held); }

  [[noreturn]] static void fail_capture();

  // These too are called within `aside`.
  virtual void* create_event() = 0;
  virtual void destroy_event(void* event) noexcept = 0;
  virtual std::shared_ptr<void> make_stream() = 0;  // that does not wait for the default stream
  virtual void copy(void* stream, void* to, std::span<const std::byte> bytes) = 0;
  virtual void synchronize(void* stream) = 0;

 private:
  DLDevice where_;
  std::once_flag flag_made_;
  std::atomic<uint32_t*> flag_ = nullptr;
  StatePool states_{*this};
};

using Cards = std::vector<std::unique_ptr<Card>>;

// Throws if there is no such GPU.
Card& card(DLDevice device);

}  // namespace sennit::device
