// The part of HIP's ABI that Sennit calls, so that building needs no ROCm.
// tests/hip/declarations.cpp holds every line of it against ROCm's own header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// Each returns a hipError_t.
#define SENNIT_HIP_FUNCTIONS(X)                                                                         \
  X(hipRuntimeGetVersion, int*)                                                                         \
  X(hipGetLastError, void)                                                                              \
  X(hipGetDeviceCount, int*)                                                                            \
  X(hipGetDevice, int*)                                                                                 \
  X(hipSetDevice, int)                                                                                  \
  X(hipGetDevicePropertiesR0600, hipDeviceProp_tR0600*, int)                                            \
  X(hipDeviceGetAttribute, int*, hipDeviceAttribute_t, int)                                             \
  X(hipDeviceEnablePeerAccess, int, unsigned)                                                           \
  X(hipModuleLoadData, hipModule_t*, const void*)                                                       \
  X(hipModuleGetFunction, hipFunction_t*, hipModule_t, const char*)                                     \
  X(hipModuleLaunchKernel, hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,   \
    unsigned, hipStream_t, void**, void**)                                                              \
  X(hipExtMallocWithFlags, void**, size_t, unsigned)                                                    \
  X(hipHostMalloc, void**, size_t, unsigned)                                                            \
  X(hipFree, void*)                                                                                     \
  X(hipHostFree, void*)                                                                                 \
  X(hipMemsetAsync, void*, int, size_t, hipStream_t)                                                    \
  X(hipMemcpyHtoDAsync, void*, const void*, size_t, hipStream_t)                                        \
  X(hipMemGetAddressRange, void**, size_t*, void*)                                                      \
  X(hipPointerGetAttribute, void*, hipPointer_attribute, void*)                                         \
  X(hipIpcGetMemHandle, hipIpcMemHandle_t*, void*)                                                      \
  X(hipIpcOpenMemHandle, void**, hipIpcMemHandle_t, unsigned)                                           \
  X(hipIpcCloseMemHandle, void*)                                                                        \
  X(hipStreamCreateWithFlags, hipStream_t*, unsigned)                                                   \
  X(hipExtStreamCreateWithCUMask, hipStream_t*, uint32_t, const uint32_t*)                              \
  X(hipExtStreamGetCUMask, hipStream_t, uint32_t, uint32_t*)                                            \
  X(hipStreamDestroy, hipStream_t)                                                                      \
  X(hipStreamSynchronize, hipStream_t)                                                                  \
  X(hipStreamGetId, hipStream_t, unsigned long long*)                                                   \
  X(hipStreamWaitEvent, hipStream_t, hipEvent_t, unsigned)                                              \
  X(hipEventCreateWithFlags, hipEvent_t*, unsigned)                                                     \
  X(hipEventDestroy, hipEvent_t)                                                                        \
  X(hipEventQuery, hipEvent_t)                                                                          \
  X(hipEventRecord, hipEvent_t, hipStream_t)                                                            \
  X(hipThreadExchangeStreamCaptureMode, hipStreamCaptureMode*)                                          \
  X(hipStreamGetCaptureInfo_v2, hipStream_t, hipStreamCaptureStatus*, unsigned long long*, hipGraph_t*, \
    const hipGraphNode_t**, size_t*)                                                                    \
  X(hipUserObjectCreate, hipUserObject_t*, void*, hipHostFn_t, unsigned, unsigned)                      \
  X(hipUserObjectRelease, hipUserObject_t, unsigned)                                                    \
  X(hipGraphRetainUserObject, hipGraph_t, hipUserObject_t, unsigned, unsigned)

// The type, our name, HIP's name and the value.
#define SENNIT_HIP_CONSTANTS(X)                                                                \
  X(hipError_t, kSuccess, hipSuccess, 0)                                                       \
  X(hipError_t, kOutOfMemory, hipErrorOutOfMemory, 2)                                          \
  X(hipError_t, kInsufficientDriver, hipErrorInsufficientDriver, 35)                           \
  X(hipError_t, kNoDevice, hipErrorNoDevice, 100)                                              \
  X(hipError_t, kNotReady, hipErrorNotReady, 600)                                              \
  X(hipError_t, kPeerAccessAlreadyEnabled, hipErrorPeerAccessAlreadyEnabled, 704)              \
  X(hipDeviceAttribute_t, kMultiprocessors, hipDeviceAttributeMultiprocessorCount, 63)         \
  X(hipDeviceAttribute_t, kSharedBytesPerBlock, hipDeviceAttributeMaxSharedMemoryPerBlock, 74) \
  X(hipDeviceAttribute_t, kAsicRevision, hipDeviceAttributeAsicRevision, 10012)                \
  X(hipDeviceAttribute_t, kWallClockKilohertz, hipDeviceAttributeWallClockRate, 10017)         \
  X(hipDeviceAttribute_t, kChiplets, hipDeviceAttributeNumberOfXccs, 10018)                    \
  X(hipPointer_attribute, kBufferId, HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7)                       \
  X(hipStreamCaptureMode, kCaptureRelaxed, hipStreamCaptureModeRelaxed, 2)                     \
  X(hipStreamCaptureStatus, kNotCapturing, hipStreamCaptureStatusNone, 0)                      \
  X(hipStreamCaptureStatus, kCapturing, hipStreamCaptureStatusActive, 1)                       \
  X(unsigned, kMallocDefault, hipDeviceMallocDefault, 0)                                       \
  X(unsigned, kMallocUncached, hipDeviceMallocUncached, 3)                                     \
  X(unsigned, kHostPortable, hipHostMallocPortable, 1)                                         \
  X(unsigned, kHostMapped, hipHostMallocMapped, 2)                                             \
  X(unsigned, kHostCoherent, hipHostMallocCoherent, 0x40000000)                                \
  X(unsigned, kIpcLazyPeerAccess, hipIpcMemLazyEnablePeerAccess, 1)                            \
  X(unsigned, kStreamNonBlocking, hipStreamNonBlocking, 1)                                     \
  X(unsigned, kEventWithoutTiming, hipEventDisableTiming, 2)                                   \
  X(unsigned, kNoDestructorSync, hipUserObjectNoDestructorSync, 1)                             \
  X(unsigned, kMoveUserObject, hipGraphUserObjectMove, 1)                                      \
  X(uintptr_t, kLegacyStream, hipStreamLegacy, 1)                                              \
  X(uintptr_t, kArgumentBuffer, HIP_LAUNCH_PARAM_BUFFER_POINTER, 1)                            \
  X(uintptr_t, kArgumentBytes, HIP_LAUNCH_PARAM_BUFFER_SIZE, 2)                                \
  X(uintptr_t, kArgumentsEnd, HIP_LAUNCH_PARAM_END, 3)

namespace sennit::device::hip {

enum class hipError_t : int {};
enum class hipDeviceAttribute_t : int {};
enum class hipPointer_attribute : int {};
enum class hipStreamCaptureMode : int {};
enum class hipStreamCaptureStatus : int {};

using hipModule_t = void*;
using hipFunction_t = void*;
using hipStream_t = void*;
using hipEvent_t = void*;
using hipGraph_t = void*;
using hipGraphNode_t = void*;
using hipUserObject_t = void*;
using hipHostFn_t = void (*)(void*);
using hipIpcMemHandle_t = std::array<uint8_t, 64>;

// The suffix names a layout that ROCm has frozen. Attributes give the fields that are left out here.
struct alignas(8) hipDeviceProp_tR0600 {
  std::array<char, 256> name;
  std::array<std::byte, 904> before;
  std::array<char, 256> gcnArchName;
  std::array<std::byte, 56> after;
};

#define SENNIT_DEFINE(type, name, theirs, value) inline constexpr type name{value};
SENNIT_HIP_CONSTANTS(SENNIT_DEFINE)
#undef SENNIT_DEFINE

}  // namespace sennit::device::hip
