// Partitions of the CPU: streams whose threads are pinned to some cores.
#include <sched.h>

#include <deque>

#include "core/status.h"
#include "device/cpu/device.h"
#include "device/partitioner.h"

namespace sennit::device {
namespace {

// New threads inherit the caller's cores, so the caller moves there for the length of the call.
void run_on_cores(void* cores, int32_t count, void (*task)(void*, int32_t), void* closure) {
  cpu_set_t before;
  if (sched_getaffinity(0, sizeof before, &before) != 0 ||
      sched_setaffinity(0, sizeof(cpu_set_t), static_cast<cpu_set_t*>(cores)) != 0) {
    fail(SENNIT_DEVICE_ERROR, "stream: this process may no longer use the partition's cores");
  }
  run_on_new_threads(count, [=](int i) { task(closure, i); });
  sched_setaffinity(0, sizeof before, &before);
}

class CpuPartitioner final : public Partitioner {
 public:
  CpuPartitioner() {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
      fail(SENNIT_UNSUPPORTED, "device: cannot partition a CPU of more than {} cores", CPU_SETSIZE);
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &allowed)) cores_.push_back(core);
    }
  }

  [[nodiscard]] Layout layout() const override {
    return {.groups = static_cast<int>(cores_.size()), .group_sms = 1};
  }

  void* make_stream(const Piece& piece) override {
    Pinned& made = streams_.emplace_back();
    CPU_ZERO(&made.cores);
    for (const int group : piece.groups) CPU_SET(cores_[group], &made.cores);
    made.stream = {.struct_size = sizeof made.stream,
                   .threads = static_cast<int32_t>(piece.groups.size()),
                   .parallel_for = run_on_cores,
                   .pool = &made.cores};
    return &made.stream;
  }

 private:
  struct Pinned {
    sennit_cpu_stream stream;
    cpu_set_t cores;
  };

  std::vector<int> cores_;
  std::deque<Pinned> streams_;
};

}  // namespace

std::unique_ptr<Partitioner> open_cpu_partitioner() { return std::make_unique<CpuPartitioner>(); }

bool is_partition(const sennit_cpu_stream& stream) { return stream.parallel_for == run_on_cores; }

}  // namespace sennit::device
