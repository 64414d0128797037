// A block's shared memory. Kernels are compiled with `__shared__` as `thread_local`, so theirs is their
// library's thread-local segment, and each block's bytes are copied there for its turn.
#pragma once

#include <link.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace sennit::gpu {
inline constexpr size_t kLaunchSharedBytes = 512 << 10;
extern thread_local std::byte launch_shared[kLaunchSharedBytes];  // what dynamic_shared() gives
}  // namespace sennit::gpu

namespace emulator {

// This thread's segment of the library that holds `code`.
inline std::span<std::byte> thread_local_segment(const void* code) {
  struct Search {
    Dl_info library;
    std::span<std::byte> segment;
  } search{};
  dladdr(code, &search.library);
  const auto visit = [](dl_phdr_info* info, size_t, void* data) {
    auto& [library, segment] = *static_cast<Search*>(data);
    if (info->dlpi_addr != reinterpret_cast<ElfW(Addr)>(library.dli_fbase)) return 0;
    for (const auto& header : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
      size_t start[] = {info->dlpi_tls_modid, 0};
      if (header.p_type == PT_TLS) segment = {static_cast<std::byte*>(__tls_get_addr(start)), header.p_memsz};
    }
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.segment;
}

class SharedMemory {
 public:
  SharedMemory(std::span<std::byte> declared, size_t launch_bytes)
      : declared_(declared),
        dynamic_(sennit::gpu::launch_shared, launch_bytes + kGuardBytes),
        saved_(declared_.size() + dynamic_.size(), kPoison) {}

  void restore() const {
    std::copy_n(saved_.data(), declared_.size(), declared_.data());
    std::copy_n(saved_.data() + declared_.size(), dynamic_.size(), dynamic_.data());
  }

  void save() { std::ranges::copy(dynamic_, std::ranges::copy(declared_, saved_.data()).out); }

  // Once saved: whether the block wrote just past what its launch asked for.
  [[nodiscard]] bool overrun() const {
    return std::count(saved_.end() - kGuardBytes, saved_.end(), kPoison) != kGuardBytes;
  }

 private:
  static constexpr std::byte kPoison{0xFF};  // a NaN to whoever reads before a write
  static constexpr int kGuardBytes = 256;

  std::span<std::byte> declared_;
  std::span<std::byte> dynamic_;
  std::vector<std::byte> saved_;
};

}  // namespace emulator
