// A GPU behind a vendor's driver. Drivers supply the plain calls, and what is built from them is written
// once.
#pragma once

#include <atomic>

#include "device/partitioner.h"
#include "device/sharing.h"
#include "device/state_pool.h"

namespace sennit::device {

enum class Place {
  kDevice,  // for this GPU's kernels alone
  kPeers,   // on this GPU, where other GPUs write while its kernels poll
  kHost,    // where the host reads what running kernels write, at the same address
};

class Card : public Device {
 public:
  struct StreamState {
    void* graph;  // being captured, or null
    uint64_t
        id;  // outside a capture. A handle can be reused while a destroyed stream's work runs, and this not.
  };

  explicit Card(DLDevice where);

  void* barrier_state(void* stream) final;
  uint32_t* timeout_flag() final;
  void check() final;

  // These two have finished when they return, and wait for no stream of the caller's.
  std::byte* allocate_zeroed(size_t bytes, Place place);
  void write(void* to, std::span<const std::byte> bytes);

  [[nodiscard]] virtual bool has_programmatic_launch() const = 0;
  virtual std::unique_ptr<Partitioner> open_partitioner() = 0;

  virtual StreamState inspect(void* stream) = 0;
  virtual void record(void* event, void* stream) = 0;
  virtual void wait(void* stream, void* event) = 0;
  virtual uint64_t allocation_id(const void* data) = 0;

  // Runs `work` with this GPU current, where its calls neither join nor break a capture on any thread.
  virtual void aside(const std::function<void()>& work) = 0;

  // The rest are called within `aside`.
  virtual void* allocate(size_t bytes, Place place) = 0;
  virtual void release(void* memory, Place place) noexcept = 0;
  virtual void* make_event() = 0;
  virtual void destroy_event(void* event) noexcept = 0;
  virtual void preload(Kernel kernel) = 0;
  virtual void enable_peer(int index) = 0;
  virtual std::span<const uint8_t> allocation_of(const void* data) = 0;
  virtual MemoryHandle export_allocation(const void* base) = 0;
  virtual void* import_allocation(const MemoryHandle& handle) = 0;  // the driver counts a handle's openings
  virtual void close_import(void* base) noexcept = 0;

 protected:
  [[nodiscard]] int index() const { return where_.device_id; }

  // Deletes the lease once the graph and all its instances are destroyed and have finished, or at once if it
  // throws.
  virtual void give_to_graph(void* graph, std::unique_ptr<StatePool::Lease> lease) = 0;
  static void end_lease(void* lease) { delete static_cast<StatePool::Lease*>(lease); }

  [[noreturn]] static void fail_capture();

  virtual std::shared_ptr<void> make_stream() = 0;  // that does not wait for the default stream
  virtual void copy(void* stream, void* to, std::span<const std::byte> bytes) = 0;
  virtual void synchronize(void* stream) = 0;

 private:
  void on_side_stream(const std::function<void(void* stream)>& work);

  DLDevice where_;
  std::once_flag flag_made_;
  std::atomic<uint32_t*> flag_ = nullptr;
  StatePool states_;
};

using Cards = std::vector<std::unique_ptr<Card>>;

// Throws if there is no such GPU.
Card& card(DLDevice device);

}  // namespace sennit::device
