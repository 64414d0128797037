#include "device/cpu/device.h"

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <thread>
#include <vector>

#include "core/status.h"

namespace sennit::device {
namespace {

CpuIsa detect_isa() {
  const char* setting = std::getenv("SENNIT_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): only read
  const std::string_view wanted = setting != nullptr ? setting : "";
  if (wanted == "plain") return CpuIsa::kPlain;
  if (!wanted.empty() && wanted != "avx2")
    fail(SENNIT_INVALID_VALUE, "SENNIT_CPU_ISA: expected 'plain', 'avx2' or nothing, got '{}'", wanted);
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return wanted.empty() && __builtin_cpu_supports("avx512f") ? CpuIsa::kAvx512 : CpuIsa::kAvx2;
#endif
  return CpuIsa::kPlain;
}

sennit_cpu_stream read_stream(const void* given) {
  constexpr size_t kFirstSize = offsetof(sennit_cpu_stream, pool) + sizeof(void*);
  const auto stream = read_struct(static_cast<const sennit_cpu_stream*>(given), "stream", kFirstSize);
  if (stream.threads < 1)
    fail(SENNIT_INVALID_VALUE, "stream.threads: expected at least 1, got {}", stream.threads);
  return stream;
}

thread_local const sennit_cpu_stream* overriding_stream = nullptr;

}  // namespace

// Threads last for one call, so there is no pool to break in a forked child.
void run_on_new_threads(int count, const std::function<void(int)>& task) {
  std::atomic<int> next = 0;
  const auto drain = [&] {
    for (int i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::jthread> helpers;
  try {
    for (int i = 1; i < count; ++i) helpers.emplace_back(drain);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): those that started do the work
  }
  drain();
}

CpuIsa cpu_isa() {
  static const CpuIsa isa = detect_isa();
  return isa;
}

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

int cpu_cores() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

CpuStream::CpuStream(const void* stream) : stream_{} {
  if (overriding_stream != nullptr) stream = overriding_stream;
  if (stream == nullptr) {
    stream_.threads = cpu_cores();
  } else {
    stream_ = read_stream(stream);
  }
}

const sennit_cpu_stream* CpuStream::override_with(const sennit_cpu_stream* stream) {
  if (stream != nullptr) read_stream(stream);
  return std::exchange(overriding_stream, stream);
}

void CpuStream::parallel_for(int count, const std::function<void(int)>& task) const {
  if (count == 1 && !is_partition(stream_)) {
    task(0);
  } else if (stream_.parallel_for == nullptr) {
    run_on_new_threads(count, task);
  } else {
    const auto* pointer = &task;
    const auto call = [](void* closure, int32_t i) { (**static_cast<decltype(pointer)*>(closure))(i); };
    stream_.parallel_for(stream_.pool, count, call, static_cast<void*>(&pointer));
  }
}

}  // namespace sennit::device
