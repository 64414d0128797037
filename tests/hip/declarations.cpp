// Compiles, and exits with 0, only if src/device/hip/api.h agrees with the hip_runtime_api.h that it is
// given.
#include <cstdio>
#include <type_traits>

#include "device/hip/api.h"

#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

namespace ours = sennit::device::hip;

// Here the list's type names are ROCm's.
#define SAME_FUNCTION(name, ...) \
  static_assert(std::is_same_v<decltype(name), hipError_t(__VA_ARGS__)>, #name);
SENNIT_HIP_FUNCTIONS(SAME_FUNCTION)
static_assert(std::is_same_v<decltype(hipGetErrorName), const char*(hipError_t)>);
static_assert(std::is_same_v<decltype(hipGetErrorString), const char*(hipError_t)>);

template <class Ours, class Theirs>
constexpr bool kPassedAlike =
    sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs) &&
    std::is_enum_v<Ours> == std::is_enum_v<Theirs> && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
    std::is_trivially_copyable_v<Ours> && std::is_trivially_copyable_v<Theirs>;

#define SAME_TYPE(name) static_assert(kPassedAlike<ours::name, name>, #name)
SAME_TYPE(hipError_t);
SAME_TYPE(hipDeviceAttribute_t);
SAME_TYPE(hipPointer_attribute);
SAME_TYPE(hipStreamCaptureMode);
SAME_TYPE(hipStreamCaptureStatus);
SAME_TYPE(hipModule_t);
SAME_TYPE(hipFunction_t);
SAME_TYPE(hipStream_t);
SAME_TYPE(hipEvent_t);
SAME_TYPE(hipGraph_t);
SAME_TYPE(hipGraphNode_t);
SAME_TYPE(hipUserObject_t);
SAME_TYPE(hipIpcMemHandle_t);
SAME_TYPE(hipDeviceProp_tR0600);
static_assert(std::is_same_v<ours::hipHostFn_t, hipHostFn_t>);

#define SAME_FIELD(name)                                                                              \
  static_assert(offsetof(ours::hipDeviceProp_tR0600, name) == offsetof(hipDeviceProp_tR0600, name) && \
                sizeof(ours::hipDeviceProp_tR0600::name) == sizeof(hipDeviceProp_tR0600::name))
SAME_FIELD(name);
SAME_FIELD(gcnArchName);

// Some of ROCm's constants are pointers, which no constant expression can compare.
int main() {
  int wrong = 0;
#define SAME_VALUE(type, name, theirs, value) \
  if ((uintptr_t)ours::name != (uintptr_t)(theirs)) wrong = std::puts(#theirs) + 1;
  SENNIT_HIP_CONSTANTS(SAME_VALUE)
  return wrong == 0 ? 0 : 1;
}
