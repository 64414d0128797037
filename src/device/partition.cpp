// The C functions for partitions.
#include <sennit/partition.h>

#include "core/status.h"
#include "core/tensor.h"
#include "device/card.h"
#include "device/cpu/device.h"
#include "device/partition_pool.h"

struct sennit_partition {
  sennit::device::PartitionPool* pool;
  sennit::device::PartitionPool::Grant grant;
};

namespace sennit::device {
namespace {

std::unique_ptr<PartitionPool> open_pool(DLDevice device) {
  if (device.device_type == kDLCPU) return std::make_unique<PartitionPool>(open_cpu_partitioner(), "cores");
  const char* units = device.device_type == kDLROCM ? "CUs of " : "SMs of ";
  return std::make_unique<PartitionPool>(card(device).open_partitioner(), units + device_name(device));
}

PartitionPool& pool_of(DLDevice device) {
  static std::mutex mutex;
  // Never destroyed: a partition may be released while the process exits.
  static auto* const pools = new std::map<std::pair<int, int>, std::unique_ptr<PartitionPool>>;
  const std::scoped_lock lock(mutex);
  auto& pool = (*pools)[{device.device_type, device.device_type == kDLCPU ? 0 : device.device_id}];
  if (pool == nullptr) pool = open_pool(device);
  return *pool;
}

}  // namespace
}  // namespace sennit::device

using namespace sennit;

sennit_status sennit_partition_split(DLDevice device, const int32_t* sizes, int32_t count,
                                     sennit_partition** partitions) {
  return guarded([=] {
    if (count < 1) fail(SENNIT_INVALID_VALUE, "count: expected at least 1, got {}", count);
    required(sizes, "sizes");
    required(partitions, "partitions");
    device::PartitionPool& pool = device::pool_of(device);
    std::vector<std::unique_ptr<sennit_partition>> made(
        count);  // first, so that nothing fails after the split
    for (auto& partition : made) partition = std::make_unique<sennit_partition>();
    auto grants = pool.split({sizes, made.size()});
    for (size_t i = 0; i < made.size(); ++i) {
      *made[i] = {&pool, std::move(grants[i])};
      partitions[i] = made[i].release();
    }
  });
}

sennit_status sennit_partition_available(DLDevice device, int32_t* sm_count) {
  return guarded([=] { required(sm_count, "sm_count") = device::pool_of(device).available(); });
}

sennit_status sennit_partition_sm_count(const sennit_partition* partition, int32_t* sm_count) {
  return guarded([=] { required(sm_count, "sm_count") = required(partition, "partition").grant.sm_count; });
}

sennit_status sennit_partition_cluster_sm_count(const sennit_partition* partition, int32_t* sm_count) {
  return guarded(
      [=] { required(sm_count, "sm_count") = required(partition, "partition").grant.cluster_sm_count; });
}

sennit_status sennit_partition_stream(const sennit_partition* partition, void** stream) {
  return guarded([=] { required(stream, "stream") = required(partition, "partition").grant.stream; });
}

void sennit_partition_release(sennit_partition* partition) {
  if (partition == nullptr) return;
  partition->pool->release(partition->grant);
  delete partition;
}

sennit_status sennit_cpu_stream_override(const sennit_cpu_stream* stream,
                                         const sennit_cpu_stream** previous) {
  return guarded([=] {
    const sennit_cpu_stream* replaced = device::CpuStream::override_with(stream);
    if (previous != nullptr) *previous = replaced;
  });
}
