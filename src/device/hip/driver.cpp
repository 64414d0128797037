#include "device/hip/driver.h"

#include <link.h>

#include <cstdlib>
#include <optional>

#include "device/symbols.h"

namespace sennit::device::hip {
namespace {

// By its file's name, because wheels bundle it under names of their own. A second copy would not know
// the first one's streams and memory.
void* loaded_library() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* found) {
        const std::string_view name = object->dlpi_name;
        if (!name.substr(name.rfind('/') + 1).starts_with("libamdhip64")) return 0;
        *static_cast<std::string*>(found) = name;
        return 1;
      },
      &path);
  return path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
}

void* open_library() {
  if (void* loaded = loaded_library()) return loaded;
  const char* home = std::getenv("ROCM_PATH");  // NOLINT(concurrency-mt-unsafe)
  const std::string chosen = home != nullptr && *home != 0 ? home + std::string("/lib/") : "";
  for (const std::string& folder : {chosen, std::string(), std::string("/opt/rocm/lib/")}) {
    for (const char* name : {"libamdhip64.so.7", "libamdhip64.so"}) {
      if (void* library = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    }
  }
  return nullptr;
}

std::optional<Driver> open_driver() {
  const Symbols symbols{open_library(), "the HIP runtime"};
  if (symbols.library == nullptr) return std::nullopt;
  Driver driver{};
#define SENNIT_RESOLVE(name, ...) symbols.resolve(#name, driver.name);
  // Every version has these, and an old one is no error on a machine that has no card for it.
  SENNIT_RESOLVE(hipGetLastError)
  SENNIT_RESOLVE(hipGetErrorName)
  SENNIT_RESOLVE(hipGetErrorString)
  SENNIT_RESOLVE(hipGetDeviceCount)
  SENNIT_RESOLVE(hipRuntimeGetVersion)
  const hipError_t counted = driver.hipGetDeviceCount(&driver.device_count);
  if (!succeeded(driver, counted) && (counted == kNoDevice || counted == kInsufficientDriver))
    return std::nullopt;
  check(driver, counted, "hipGetDeviceCount");

  int version = 0;
  SENNIT_HIP(driver, hipRuntimeGetVersion, &version);
  const int major = version / 10'000'000;
  const int minor = version / 100'000 % 100;
  driver.version = major * 1000 + minor * 10;
  if (driver.version < kOldestDriver) {
    fail(SENNIT_UNSUPPORTED, "the HIP runtime is {}.{}, and Sennit needs {}.{} or later", major, minor,
         kOldestDriver / 1000, kOldestDriver % 1000 / 10);
  }
  SENNIT_HIP_FUNCTIONS(SENNIT_RESOLVE)
#undef SENNIT_RESOLVE
  return driver;
}

}  // namespace

const Driver* find_driver() {
  static const std::optional<Driver> driver = open_driver();
  return driver ? &*driver : nullptr;
}

bool succeeded(const Driver& driver, hipError_t result) noexcept {
  if (result != kSuccess) driver.hipGetLastError();
  return result == kSuccess;
}

void check(const Driver& driver, hipError_t result, const char* call) {
  if (succeeded(driver, result)) return;
  fail(result == kOutOfMemory ? SENNIT_OUT_OF_MEMORY : SENNIT_DEVICE_ERROR, "{} failed with {}: {}", call,
       driver.hipGetErrorName(result), driver.hipGetErrorString(result));
}

}  // namespace sennit::device::hip
