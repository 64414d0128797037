// The CPU as a device: its instruction set and its threads.
#pragma once

#include <sennit/base.h>

#include <functional>
#include <string>

namespace sennit::device {

enum class CpuIsa { kPlain, kAvx2, kAvx512 };  // each includes those before; kAvx2 has FMA and F16C

// The best that this processor runs, unless SENNIT_CPU_ISA is "plain".
CpuIsa cpu_isa();
std::string cpu_name();
int cpu_cores();

// Calls task(i) for each i below `count`, on this thread and on others that last for the call.
void run_on_new_threads(int count, const std::function<void(int)>& task);

// Whether the stream is a partition's, whose work must stay on its cores.
bool is_partition(const sennit_cpu_stream& stream);

class CpuStream {
 public:
  // Checks an op's `stream` argument, which may be null.
  explicit CpuStream(const void* stream);

  // Sets the stream that this thread's ops take in place of their own, and returns the last one.
  static const sennit_cpu_stream* override_with(const sennit_cpu_stream* stream);

  [[nodiscard]] int threads() const { return stream_.threads; }

  // Calls task(i) for each i below `count`, which is at most threads(). The task must not throw.
  void parallel_for(int count, const std::function<void(int)>& task) const;

 private:
  sennit_cpu_stream stream_;
};

}  // namespace sennit::device
