// Allocations and their handles. Unlike HIP's, a handle opens in its own process, and only there.
#include <cstring>
#include <map>

#include "machine.h"

namespace sennit::device::hip {
namespace {

constexpr std::align_val_t kPage{4096};

struct Allocation {
  size_t bytes;
  unsigned flags;
  bool on_host;
  uint32_t id;
  int openings = 0;
};

// By their start, highest first. Never destroyed, like the memory that Sennit keeps until the end.
auto& allocations = *new std::map<char*, Allocation, std::greater<>>;

auto& allocation_at(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const auto found = allocations.lower_bound(byte);
  require(found != allocations.end() && byte < found->first + found->second.bytes, "not allocated by HIP",
          kNotFound);
  return *found;
}

Allocation& allocation_from(const void* start) {
  auto& [base, allocation] = allocation_at(start);
  require(base == start, "not the start of an allocation");
  return allocation;
}

void* allocate(size_t bytes, unsigned flags, bool on_host) {
  static uint32_t made = 0;
  require_no_capture();
  auto* memory = static_cast<char*>(operator new(bytes, kPage));
  std::memset(memory, 0xA5, bytes);
  allocations[memory] = {bytes, flags, on_host, ++made};
  ++live_objects;
  return memory;
}

void release(void* memory, bool on_host) {
  require_no_capture();
  require(allocation_from(memory).on_host == on_host, "freed as the other kind of memory");
  allocations.erase(static_cast<char*>(memory));
  operator delete(memory, kPage);
  --live_objects;
}

}  // namespace

extern "C" long hip_double_flags_of(const void* memory) {
  long flags = -1;
  serve(__func__, [&] { flags = allocation_at(memory).second.flags; });
  return flags;
}

hipError_t hipExtMallocWithFlags(void** memory, size_t bytes, unsigned flags) {
  return serve(__func__, [&] { *memory = allocate(bytes, flags, false); });
}

hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned flags) {
  return serve(__func__, [&] { *memory = allocate(bytes, flags, true); });
}

hipError_t hipFree(void* memory) {
  return serve(__func__, [&] { release(memory, false); });
}

hipError_t hipHostFree(void* memory) {
  return serve(__func__, [&] { release(memory, true); });
}

hipError_t hipMemsetAsync(void* memory, int value, size_t bytes, hipStream_t stream) {
  return serve(__func__, [&] {
    if (const Work now = submit(stream, [=] { return std::memset(memory, value, bytes), true; })) now();
  });
}

hipError_t hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, hipStream_t stream) {
  return serve(__func__, [&] {
    if (const Work now = submit(stream, [=] { return std::memcpy(to, from, bytes), true; })) now();
  });
}

hipError_t hipMemGetAddressRange(void** base, size_t* bytes, void* address) {
  return serve(__func__, [&] {
    *base = allocation_at(address).first;
    *bytes = allocation_at(address).second.bytes;
  });
}

hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute which, void* address) {
  return serve(__func__, [&] {
    require(which == kBufferId, "no such attribute");
    std::memcpy(value, &allocation_at(address).second.id, sizeof(uint32_t));
  });
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* memory) {
  return serve(__func__, [&] {
    require(!allocation_from(memory).on_host, "host memory has no handle");
    std::memcpy(handle->data(), static_cast<void*>(&memory), sizeof memory);
  });
}

hipError_t hipIpcOpenMemHandle(void** memory, hipIpcMemHandle_t handle, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == kIpcLazyPeerAccess, "the one flag is required");
    std::memcpy(static_cast<void*>(memory), handle.data(), sizeof *memory);
    ++allocation_from(*memory).openings;
    ++live_objects;
  });
}

hipError_t hipIpcCloseMemHandle(void* memory) {
  return serve(__func__, [&] {
    require(allocation_from(memory).openings-- > 0, "not opened");
    --live_objects;
  });
}

}  // namespace sennit::device::hip
