/* What every Sennit call shares: statuses, versions, devices and streams.
 *
 * Rules of the ABI
 *  - A shipped symbol never changes.
 *  - An argument struct starts with its own size and grows only at its end. Fields that an older
 *    caller's struct lacks are taken as zero. A newer caller's struct is refused if it sets a field
 *    that this library does not know.
 *  - An optional value is a pointer, and NULL means absent.
 *  - A refused call has written nothing. No call ends the process or lets an exception out.
 *  - Every function may be called from any thread.
 */
#ifndef SENNIT_BASE_H_
#define SENNIT_BASE_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define SENNIT_VERSION_MAJOR 0
#define SENNIT_VERSION_MINOR 1
#define SENNIT_VERSION_PATCH 0

#define SENNIT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t sennit_status;
enum {
  SENNIT_OK = 0,
  SENNIT_INVALID_VALUE = 1, /* a shape, stride, device or number is wrong */
  SENNIT_INVALID_TYPE = 2,  /* a tensor's element type is wrong */
  SENNIT_UNSUPPORTED = 3,   /* a legal call that this machine, pack or library version cannot serve */
  SENNIT_DEVICE_ERROR = 4,  /* the GPU driver failed */
  SENNIT_TIMEOUT = 5,       /* a bounded wait in an earlier launch ran out */
  SENNIT_PACK_ERROR = 6,    /* a kernel pack or tuned table is missing, corrupt or cannot be built */
  SENNIT_OUT_OF_MEMORY = 7,
  SENNIT_INTERNAL_ERROR = 8,
  SENNIT_COMM_ERROR = 9 /* ranks made calls that do not match */
};

/* Why this thread's last failed call failed. Valid until its next failure. */
SENNIT_API const char* sennit_last_error(void);

/* The library's version, as "major.minor.patch". */
SENNIT_API const char* sennit_version(void);

/* An op's `stream` is a CUstream on kDLCUDA and a hipStream_t on kDLROCM, where NULL is the legacy default
 * stream. On the CPU it points to one of these, or is NULL for one thread on each core that the process may
 * use. */
typedef struct sennit_cpu_stream {
  size_t struct_size;
  int32_t threads; /* at least 1 */
  /* Optional: lends Sennit the caller's thread pool. It must call task(closure, i) once for each i
   * below `count`, in any order and on any threads, and return when all have returned. */
  void (*parallel_for)(void* pool, int32_t count, void (*task)(void* closure, int32_t i), void* closure);
  void* pool;
} sennit_cpu_stream;

typedef struct sennit_device_info {
  size_t struct_size;
  char name[128];
  char target[64];        /* "sm_90", "gfx942:sramecc+:xnack-"; "avx512", "avx2" or "plain" for the CPU */
  int32_t sm_count;       /* AMD's CUs; on the CPU, the cores that the process may use */
  int32_t driver_version; /* 13000 for CUDA 13.0, 7010 for HIP 7.1; 0 for the CPU */
} sennit_device_info;

/* How many devices of `type` (a DLDeviceType) are present. A missing driver gives 0. */
SENNIT_API sennit_status sennit_device_count(int32_t type, int32_t* count);

/* Fills `info`, whose struct_size the caller has set. */
SENNIT_API sennit_status sennit_device_describe(DLDevice device, sennit_device_info* info);

/* SENNIT_TIMEOUT, once, if a wait ran out in a launch on `device` since the last report. Every op
 * makes this check first; call it yourself after synchronising a graph replay. Does not block.
 * It also returns, once, the failure of a communicator on `device` that no call has returned yet. */
SENNIT_API sennit_status sennit_device_check(DLDevice device);

#ifdef __cplusplus
}
#endif

#endif /* SENNIT_BASE_H_ */
