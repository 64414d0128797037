// The CUDA driver, opened at run time. The library links no part of CUDA.
#pragma once

#include <cuda.h>

#include "device/symbols.h"

// cuda.h renames some of these to their current versions, and the lookup follows it.
#define SENNIT_CUDA_FUNCTIONS(X)       \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorName)                    \
  X(cuGetErrorString)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxGetDevice)                    \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuGreenCtxGetDevResource)          \
  X(cuLibraryLoadData)                 \
  X(cuLibraryGetKernel)                \
  X(cuKernelSetAttribute)              \
  X(cuLaunchKernelEx)                  \
  X(cuTensorMapEncodeTiled)            \
  X(cuMemAlloc)                        \
  X(cuMemHostAlloc)                    \
  X(cuMemsetD8Async)                   \
  X(cuStreamCreate)                    \
  X(cuStreamSynchronize)               \
  X(cuStreamGetId)                     \
  X(cuStreamGetGreenCtx)               \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuCtxEnablePeerAccess)             \
  X(cuKernelGetFunction)               \
  X(cuFuncLoad)                        \
  X(cuMemFree)                         \
  X(cuMemFreeHost)                     \
  X(cuMemGetAddressRange)              \
  X(cuMemcpyHtoDAsync)                 \
  X(cuPointerGetAttribute)             \
  X(cuIpcGetMemHandle)                 \
  X(cuIpcOpenMemHandle)                \
  X(cuIpcCloseMemHandle)               \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventQuery)                      \
  X(cuEventRecord)                     \
  X(cuStreamDestroy)                   \
  X(cuStreamWaitEvent)                 \
  X(cuUserObjectCreate)                \
  X(cuUserObjectRelease)               \
  X(cuGraphRetainUserObject)

namespace sennit::device::cuda {

inline constexpr int kOldestDriver = 12040;  // for green contexts

struct Driver {
#define SENNIT_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  SENNIT_CUDA_FUNCTIONS(SENNIT_DECLARE)
#undef SENNIT_DECLARE

  // Named with its version, because CUDA 12's and 13's headers give the plain name different signatures.
  CUresult (*cuStreamGetCaptureInfo_v2)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                        const CUgraphNode**, size_t*);
  Symbols symbols;
  int version;
  int device_count;
};

// Null where there is no driver or no GPU. Throws if the driver is too old or fails to start.
const Driver* find_driver();

// Throws SENNIT_DEVICE_ERROR, or SENNIT_OUT_OF_MEMORY, unless `result` is a success.
void check(const Driver& driver, CUresult result, const char* call);

#define SENNIT_CU(driver, name, ...) ::sennit::device::cuda::check(driver, (driver).name(__VA_ARGS__), #name)

}  // namespace sennit::device::cuda
