#include "ops/comm/handle.h"

#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>
#include <random>

#include "core/status.h"
#include "ops/comm/digest.h"
#include "ops/comm/params.h"

namespace sennit::comm {
namespace {

static_assert(sizeof(Handle) <= sizeof(sennit_comm_handle));

uint64_t random_name() {
  std::random_device source;
  return uint64_t{source()} << 32U | source();
}

uint64_t this_format() {
  return digest(fmt::format("sennit {} {} {}", sennit_version(), sizeof(Window), sizeof(Header)));
}

uint64_t this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return digest(boot + host.data());
}

// Process ids repeat across namespaces, and a random name alone would survive a fork.
uint64_t this_process() {
  static const uint64_t name = random_name();
  return name + getpid();
}

struct Windows {
  std::mutex mutex;
  std::map<uint64_t, std::weak_ptr<uint8_t>> by_name;
};

Windows& windows() {
  static auto* const all = new Windows;  // never destroyed: another thread may connect during exit
  return *all;
}

}  // namespace

Handle Handle::of(const sennit_comm_config& config, uint64_t window, const uint8_t* data, size_t bytes) {
  return {.format = this_format(),
          .machine = this_machine(),
          .process = this_process(),
          .window = window,
          .max_bytes = config.max_bytes,
          .address = reinterpret_cast<uint64_t>(data),
          .bytes = bytes,
          .device = config.device,
          .rank = config.rank,
          .world = config.world_size,
          .region = 0,
          .is_exported = 0,
          .exported = {}};
}

Handle Handle::read(const sennit_comm_handle& given, const char* name) {
  Handle handle{};
  std::memcpy(&handle, given.bytes, sizeof handle);
  if (handle.format != this_format()) {
    fail(SENNIT_INVALID_VALUE, "{}: expected a handle made by Sennit {}", name, sennit_version());
  }
  return handle;
}

sennit_comm_handle Handle::written() const {
  sennit_comm_handle opaque{};
  std::memcpy(opaque.bytes, this, sizeof *this);
  return opaque;
}

bool Handle::is_local() const { return process == this_process(); }

bool Handle::shares_device_with(const Handle& other) const {
  return process == other.process && device.device_id == other.device.device_id;
}

uint64_t publish_window(const device::Memory& window) {
  const std::scoped_lock lock(windows().mutex);
  std::erase_if(windows().by_name, [](const auto& entry) { return entry.second.expired(); });
  const uint64_t name = random_name();
  windows().by_name[name] = window;
  return name;
}

device::Memory open_memory(const Handle& handle, device::Sharing& sharing) {
  if (handle.machine != this_machine())
    fail(SENNIT_UNSUPPORTED, "rank {} is on another machine", handle.rank);
  if (!handle.is_local()) {
    if (handle.is_exported == 0) fail(SENNIT_UNSUPPORTED, "rank {} cannot share its memory", handle.rank);
    return sharing.import_memory(handle.exported, handle.bytes);
  }
  sharing.reach(handle.device);
  if (handle.region != 0) {  // its owner keeps it
    return {device::Memory(),
            reinterpret_cast<uint8_t*>(handle.address)};  // NOLINT(performance-no-int-to-ptr)
  }
  const std::scoped_lock lock(windows().mutex);
  device::Memory window = windows().by_name[handle.window].lock();
  if (!window) fail(SENNIT_INVALID_VALUE, "handles: rank {}'s communicator has been destroyed", handle.rank);
  return window;
}

}  // namespace sennit::comm
