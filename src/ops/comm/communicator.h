// One rank's end of a group: its peers' memory, its registered buffers and the order of its calls.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/comm/backend.h"
#include "ops/comm/handle.h"

namespace sennit::comm {

class Communicator {
 public:
  explicit Communicator(const sennit_comm_config& config);

  [[nodiscard]] const Handle& handle() const { return handle_; }
  void connect(const sennit_comm_handle* handles);
  void disconnect();
  [[nodiscard]] bool is_captured() const { return backend_->is_captured(); }

  Handle register_region(const uint8_t* data, size_t bytes, int fd);
  void attach(const Handle& region);
  void release(const Handle& region);

  void check();
  void report();  // `check`, unless that has thrown before

  void skip(std::optional<void*> stream);
  void run(Collective collective, const sennit_comm_args& args);
  void agree(Collective collective, const sennit_comm_args& args);
  void spoil(const sennit_comm_args& args);
  void post_pre(const sennit_mhc_args& args);
  void post_pre_sharded(const sennit_mhc_args& args, std::optional<Dims> sizes);

 private:
  struct OwnRegion {
    uintptr_t address;
    size_t bytes;
    uint64_t allocation;
    uint32_t id;
  };

  // Holds the communicator for one call.
  class Exclusive;

  void expect_connected() const;
  void expect_region(const Handle& region) const;
  Source find_source(const Call& call);
  template <class Launch>
  void take_turn(Call& call, Launch launch);

  sennit_comm_config config_;
  std::unique_ptr<Backend> backend_;
  device::Memory window_;
  Handle handle_{};

  std::atomic<bool> reported_ = false;

  std::mutex mutex_;  // for all below, and the back end
  std::atomic<std::thread::id> holder_;
  std::vector<device::Memory> windows_;
  std::vector<Handle> peers_;
  std::vector<OwnRegion> regions_;
  std::map<std::pair<int, uint32_t>, device::Memory> attached_;  // by owner and id
  uint32_t registrations_ = 0;
};

}  // namespace sennit::comm
