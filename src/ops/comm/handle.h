// What a sennit_comm_handle holds, and how the memory that it describes is found.
#pragma once

#include <sennit/comm.h>

#include "device/sharing.h"

namespace sennit::comm {

struct Handle {
  uint64_t format;   // changes with the library's version
  uint64_t machine;  // its boot and its name
  uint64_t process;
  uint64_t window;  // a random name for its maker's window
  uint64_t max_bytes;
  uint64_t address;
  uint64_t bytes;
  DLDevice device;
  int32_t rank;
  int32_t world;
  uint32_t region;  // 0: this is the window
  uint32_t is_exported;
  device::Exported exported;

  // With this process's and this rank's identity.
  static Handle of(const sennit_comm_config& config, uint64_t window, const uint8_t* data, size_t bytes);

  // Throws unless this version of the library wrote it.
  static Handle read(const sennit_comm_handle& given, const char* name);
  [[nodiscard]] sennit_comm_handle written() const;

  [[nodiscard]] bool is_local() const;

  // Then each rank's memory is the other's own, and needs no peer access.
  [[nodiscard]] bool shares_device_with(const Handle& other) const;
};

// Names a window, so that ranks in this process can share its ownership.
uint64_t publish_window(const device::Memory& window);

// Throws SENNIT_UNSUPPORTED if the memory is out of reach.
device::Memory open_memory(const Handle& handle, device::Sharing& sharing);

}  // namespace sennit::comm
