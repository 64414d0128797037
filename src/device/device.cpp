// The machine's devices, and the C functions that describe them.
#include "device/device.h"

#include "core/status.h"
#include "core/tensor.h"
#include "device/cpu/device.h"
#include "device/cuda/device.h"
#include "device/hip/device.h"

namespace sennit::device {
namespace {

// Never destroyed: the driver may end a graph's lease while the process exits.
template <class Driver>
const Cards& open_all(const Driver* driver) {
  auto found = std::make_unique<Cards>();
  for (int i = 0; driver != nullptr && i < driver->device_count; ++i)
    found->push_back(open_device(*driver, i));
  return *found.release();
}

// A vendor's driver is opened when one of its devices is first asked for.
const Cards* cards_of(int32_t type) {
  if (type == kDLCUDA) {
    static const Cards& cards = open_all(cuda::find_driver());
    return &cards;
  }
  if (type == kDLROCM) {
    static const Cards& cards = open_all(hip::find_driver());
    return &cards;
  }
  return nullptr;
}

int count_of(int32_t type) {
  const Cards* cards = cards_of(type);
  return cards == nullptr ? 0 : static_cast<int>(cards->size());
}

Properties describe(DLDevice device) {
  if (device.device_type != kDLCPU) return gpu(device).properties();
  constexpr std::array kIsaNames{"plain", "avx2", "avx512"};
  return {cpu_name(), kIsaNames.at(static_cast<size_t>(cpu_isa())), cpu_cores(), 0, 0};
}

}  // namespace

int gpu_count(DLDeviceType type) { return count_of(type); }

Card& card(DLDevice device) {
  const Cards* cards = cards_of(device.device_type);
  if (cards == nullptr) {
    fail(SENNIT_UNSUPPORTED, "device: expected the CPU or a CUDA or ROCm device, got {}",
         device_name(device));
  }
  if (device.device_id < 0 || device.device_id >= std::ssize(*cards)) {
    fail(SENNIT_INVALID_VALUE, "device: got {}, but this process sees {} {} devices", device_name(device),
         cards->size(), device.device_type == kDLCUDA ? "CUDA" : "ROCm");
  }
  return *(*cards)[static_cast<size_t>(device.device_id)];
}

Device& gpu(DLDevice device) { return card(device); }

}  // namespace sennit::device

using namespace sennit;

sennit_status sennit_device_count(int32_t type, int32_t* count) {
  return guarded([=] { required(count, "count") = type == kDLCPU ? 1 : device::count_of(type); });
}

sennit_status sennit_device_describe(DLDevice device, sennit_device_info* info) {
  return guarded([=] {
    sennit_device_info ours{};
    ours.struct_size = required(info, "info").struct_size;
    if (ours.struct_size < sizeof ours) {
      fail(SENNIT_INVALID_VALUE, "info.struct_size: expected at least {}, got {}", sizeof ours,
           ours.struct_size);
    }
    const device::Properties properties = device::describe(device);
    properties.name.copy(ours.name, sizeof ours.name - 1);
    properties.target.copy(ours.target, sizeof ours.target - 1);
    ours.sm_count = properties.sm_count;
    ours.driver_version = properties.driver_version;
    *info = ours;
  });
}
