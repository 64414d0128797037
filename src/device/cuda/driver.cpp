#include "device/cuda/driver.h"

#include <optional>

#include "core/status.h"

namespace sennit::device::cuda {
namespace {

std::optional<Driver> open_driver() {
  // By its soname, so that a copy which the process has loaded is reused.
  const Symbols symbols{dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL), "the CUDA driver"};
  if (symbols.library == nullptr) return std::nullopt;
  Driver driver{};
  driver.symbols = symbols;
  symbols.resolve("cuDriverGetVersion", driver.cuDriverGetVersion);
  if (driver.cuDriverGetVersion(&driver.version) != CUDA_SUCCESS) return std::nullopt;  // the toolkit's stub
  if (driver.version < kOldestDriver) {
    fail(SENNIT_UNSUPPORTED, "the CUDA driver is {}.{}, and Sennit needs {}.{} or later",
         driver.version / 1000, driver.version % 1000 / 10, kOldestDriver / 1000, kOldestDriver % 1000 / 10);
  }
#define SENNIT_RESOLVE(name) symbols.resolve(SENNIT_SYMBOL(name), driver.name);
  SENNIT_CUDA_FUNCTIONS(SENNIT_RESOLVE)
  SENNIT_RESOLVE(cuStreamGetCaptureInfo_v2)
#undef SENNIT_RESOLVE
  const CUresult started = driver.cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE || started == CUDA_ERROR_STUB_LIBRARY) return std::nullopt;
  check(driver, started, "cuInit");
  SENNIT_CU(driver, cuDeviceGetCount, &driver.device_count);
  return driver;
}

}  // namespace

const Driver* find_driver() {
  static const std::optional<Driver> driver = open_driver();
  return driver ? &*driver : nullptr;
}

void check(const Driver& driver, CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  driver.cuGetErrorName(result, &name);
  driver.cuGetErrorString(result, &text);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? SENNIT_OUT_OF_MEMORY : SENNIT_DEVICE_ERROR,
       "{} failed with {}: {}", call, name != nullptr ? name : "an unknown error",
       text != nullptr ? text : "no description");
}

}  // namespace sennit::device::cuda
