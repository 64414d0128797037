/* Partitions: disjoint sets of a GPU's SMs, or of the CPU's cores, each with a stream.
 *
 * A partition holds its SMs until it is released, and no other partition gets them meanwhile. It keeps
 * its own stream's work inside them. It does not keep other streams' work out.
 */
#ifndef SENNIT_PARTITION_H_
#define SENNIT_PARTITION_H_

#include <sennit/base.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sennit_partition sennit_partition;

/* In place of a size: every SM that is still free. */
#define SENNIT_PARTITION_REST (-1)

/* Makes partitions[i], of at least sizes[i] SMs, for each i below `count`: all of them or none. Sizes are
 * rounded up to what the device can grant, which is groups of 8 on an H100. At most one is
 * SENNIT_PARTITION_REST. */
SENNIT_API sennit_status sennit_partition_split(DLDevice device, const int32_t* sizes, int32_t count,
                                                sennit_partition** partitions);

/* How many of the device's SMs no partition holds. */
SENNIT_API sennit_status sennit_partition_available(DLDevice device, int32_t* sm_count);

/* The SMs that were granted. */
SENNIT_API sennit_status sennit_partition_sm_count(const sennit_partition* partition, int32_t* sm_count);

/* Those of them that lie in whole groups. The others are scattered, and may fit no cluster of over 2 blocks.
 */
SENNIT_API sennit_status sennit_partition_cluster_sm_count(const sennit_partition* partition,
                                                           int32_t* sm_count);

/* What an op takes as its `stream`: a non-blocking CUstream, or a sennit_cpu_stream. Do not destroy it.
 * It lasts as long as the process, and so do its queued work and the graphs captured on it. */
SENNIT_API sennit_status sennit_partition_stream(const sennit_partition* partition, void** stream);

/* Lets later splits have the partition's SMs, and ends the handle. It waits for nothing. NULL is ignored. */
SENNIT_API void sennit_partition_release(sennit_partition* partition);

/* For callers who cannot choose an op's `stream`: this thread's CPU ops take `stream` in place of their own,
 * until it is set back to NULL. `previous`, which is optional, receives the one that it replaces. */
SENNIT_API sennit_status sennit_cpu_stream_override(const sennit_cpu_stream* stream,
                                                    const sennit_cpu_stream** previous);

#ifdef __cplusplus
}
#endif

#endif /* SENNIT_PARTITION_H_ */
