// The cards, and errors.
#include "machine.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>
#include <utility>

namespace sennit::device::hip {
namespace {

thread_local hipError_t last_error = kSuccess;
thread_local std::string last_reason;
std::map<std::string, hipError_t> planned_failures;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : otherwise;
}

std::vector<Model> chosen_models() {
  const std::vector<Model> known{
      {"gfx942", "gfx942:sramecc+:xnack-", 0x4c, 1, 64, 304, 8, 64 << 10, 100'000},
      {"gfx942-mi300a", "gfx942:sramecc+:xnack+", 0x4c, 1, 64, 228, 6, 64 << 10, 100'000},
      {"gfx90a", "gfx90a:sramecc+:xnack-", 0x3f, 1, 64, 110, 1, 64 << 10, 25'000},
      {"gfx950", "gfx950:sramecc+:xnack-", 0x4f, 0, 64, 256, 8, 160 << 10, 100'000},
      {"gfx1250", "gfx1250", 0x49, 1, 32, 256, 8, 320 << 10, 100'000},
      {"gfx1250-strict", "gfx1250-strict", 0xeb, 0, 32, 256, 8, 320 << 10, 100'000},
      // The same silicon, under a ROCm that does not tell it apart.
      {"gfx1250-a0", "gfx1250:xnack+", 0x49, 0, 32, 256, 8, 320 << 10, 0}};
  std::istringstream names(
      setting("HIP_DOUBLE_CARDS", "gfx942,gfx950,gfx1250,gfx1250-strict,gfx1250-a0,gfx90a"));
  std::vector<Model> chosen;
  for (std::string name; std::getline(names, name, ',');) {
    const auto found = std::ranges::find(known, name, &Model::name);
    require(found != known.end(), "HIP_DOUBLE_CARDS: no card is called " + name);
    chosen.push_back(*found);
  }
  return chosen;
}

const std::vector<Model>& models() {
  static const auto* const all = new std::vector(chosen_models());
  return *all;
}

}  // namespace

void require(bool holds, const std::string& reason, hipError_t error) {
  if (!holds) throw Refusal{error, reason};
}

hipError_t serve(const char* function, const std::function<void()>& body) try {
  const std::scoped_lock lock(serving);
  if (!planned_failures.empty()) {
    if (const auto plan = planned_failures.extract(function)) throw Refusal{plan.mapped(), "as planned"};
  }
  body();
  return kSuccess;
} catch (const Refusal& refusal) {
  last_reason = refusal.reason;
  return last_error = refusal.error;
}

const Model& model_of(int device) {
  require(device >= 0 && device < std::ssize(models()), "no such device");
  return models()[device];
}

extern "C" void hip_double_fail(const char* function, int error) {
  const std::scoped_lock lock(serving);
  planned_failures[function] = hipError_t{error};
}

extern "C" int hip_double_live_objects() { return live_objects; }

hipError_t hipGetLastError() { return std::exchange(last_error, kSuccess); }
const char* hipGetErrorName(hipError_t /*error*/) { return "hipErrorOfTheDouble"; }
const char* hipGetErrorString(hipError_t /*error*/) { return last_reason.c_str(); }

hipError_t hipRuntimeGetVersion(int* version) {
  return serve(__func__, [&] { *version = std::stoi(setting("HIP_DOUBLE_VERSION", "70125424")); });
}

hipError_t hipGetDeviceCount(int* count) {
  return serve(__func__, [&] {
    *count = static_cast<int>(models().size());
    require(*count > 0, "no card", kNoDevice);
  });
}

hipError_t hipGetDevice(int* device) {
  return serve(__func__, [&] { *device = current_device; });
}

hipError_t hipSetDevice(int device) {
  return serve(__func__, [&] {
    model_of(device);
    current_device = device;
  });
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  return serve(__func__, [&] {
    *properties = {};
    ("Double of " + model_of(device).name).copy(properties->name.data(), properties->name.size());
    model_of(device).target.copy(properties->gcnArchName.data(), properties->gcnArchName.size());
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  return serve(__func__, [&] {
    const Model& model = model_of(device);
    const std::map<hipDeviceAttribute_t, int> values{{kMultiprocessors, model.cus},
                                                     {kSharedBytesPerBlock, model.shared_bytes},
                                                     {kAsicRevision, model.revision},
                                                     {kWallClockKilohertz, model.kilohertz},
                                                     {kChiplets, model.chiplets}};
    require(values.contains(which), "no such attribute");
    *value = values.at(which);
  });
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  static std::set<std::pair<int, int>> enabled;
  return serve(__func__, [&] {
    model_of(peer);
    require(flags == 0 && peer != current_device, "a device is not its own peer");
    require(enabled.emplace(current_device, peer).second, "already enabled", kPeerAccessAlreadyEnabled);
  });
}

}  // namespace sennit::device::hip
