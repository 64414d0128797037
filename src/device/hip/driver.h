// The HIP runtime, opened at run time. The library links no part of ROCm.
#pragma once

#include "device/hip/api.h"

namespace sennit::device::hip {

inline constexpr int kOldestDriver = 7010;  // for hipStreamGetId

struct Driver {
#define SENNIT_DECLARE(name, ...) hipError_t (*name)(__VA_ARGS__);  // NOLINT(bugprone-macro-parentheses)
  SENNIT_HIP_FUNCTIONS(SENNIT_DECLARE)
#undef SENNIT_DECLARE

  const char* (*hipGetErrorName)(hipError_t);
  const char* (*hipGetErrorString)(hipError_t);
  int version;  // as CUDA writes one: 7010 for HIP 7.1
  int device_count;
};

// Null where there is no HIP or no GPU. Throws if it is too old or fails to start.
const Driver* find_driver();

// HIP keeps a failure for the thread's next hipGetLastError, where PyTorch would take it for its own. This
// clears it.
bool succeeded(const Driver& driver, hipError_t result) noexcept;

// Throws SENNIT_DEVICE_ERROR, or SENNIT_OUT_OF_MEMORY, unless `result` is a success.
void check(const Driver& driver, hipError_t result, const char* call);

#define SENNIT_HIP(driver, name, ...) ::sennit::device::hip::check(driver, (driver).name(__VA_ARGS__), #name)

}  // namespace sennit::device::hip
