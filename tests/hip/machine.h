// What the double's calls share.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "device/hip/api.h"
#include "double.h"

namespace sennit::device::hip {

#define SENNIT_DECLARE(name, ...) extern "C" hipError_t name(__VA_ARGS__);
SENNIT_HIP_FUNCTIONS(SENNIT_DECLARE)
#undef SENNIT_DECLARE
extern "C" const char* hipGetErrorName(hipError_t error);
extern "C" const char* hipGetErrorString(hipError_t error);

inline constexpr hipError_t kInvalidValue{1};
inline constexpr hipError_t kInvalidImage{200};
inline constexpr hipError_t kNoBinaryForGpu{209};
inline constexpr hipError_t kInvalidHandle{400};
inline constexpr hipError_t kNotFound{500};
inline constexpr hipError_t kLaunchFailure{719};
inline constexpr hipError_t kCaptureUnsupported{900};

struct Model {
  std::string name;
  std::string target;  // as ROCm names it
  unsigned machine;    // of the code objects that it loads
  int revision;
  int wave_size;
  int cus;
  int chiplets;
  unsigned shared_bytes;
  int kilohertz;
};

struct Refusal {
  hipError_t error;
  std::string reason;
};

void require(bool holds, const std::string& reason, hipError_t error = kInvalidValue);

// Runs a call's body under the one lock, and turns a refusal into its result.
hipError_t serve(const char* function, const std::function<void()>& body);
inline std::recursive_mutex serving;
inline std::atomic<int> live_objects;

inline thread_local int current_device = 0;
const Model& model_of(int device);

using Work = std::function<bool()>;  // says whether it succeeded

// Records `work` if the stream is being captured. Else it returns it, for the caller to do.
Work submit(hipStream_t stream, Work work);
int cus_of(hipStream_t stream);

// For calls that break any capture in progress, unless this thread has relaxed its mode.
void require_no_capture();

}  // namespace sennit::device::hip
