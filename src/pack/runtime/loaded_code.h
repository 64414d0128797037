// What the drivers have loaded. A graph may hold any kernel, so none is ever unloaded, and each is loaded
// once.
#pragma once

#include <map>
#include <mutex>

#include "device/device.h"
#include "pack/catalog.h"

namespace sennit::pack {

// Thread-safe. Devices must outlive it.
class LoadedCode {
 public:
  device::Module module(device::Device& device, const std::string& sha256, std::string_view bytes);
  device::Kernel kernel(device::Device& device, device::Module module, const KernelSpec& spec);

 private:
  std::mutex mutex_;
  std::map<std::pair<device::Device*, std::string>, device::Module> modules_;
  std::map<std::tuple<device::Module, std::string, unsigned>, device::Kernel> kernels_;
};

}  // namespace sennit::pack
