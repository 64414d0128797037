/* A test double of libamdhip64, and what tests may ask of it.
 *
 * Device memory is host memory, and work is done before its call returns. A call that breaks one of HIP's
 * rules fails, and hipGetErrorString says which. A launch must agree with its code object's own metadata.
 *
 * HIP_DOUBLE_CARDS lists its cards, by the names in machine.cpp. By default they are gfx942, gfx950, gfx1250,
 * gfx1250-strict, gfx1250-a0 and gfx90a. HIP_DOUBLE_VERSION replaces what hipRuntimeGetVersion gives.
 */
#pragma once

#include <cstddef>

extern "C" {

struct HipDoubleLaunch {
  const char* kernel;
  const char* target;
  int wave_size;
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes; /* dynamic */
  const void* params;
  size_t params_bytes;
  int cus; /* of the stream's mask */
  void* stream;
  const void* object; /* the code object that holds the kernel */
  size_t object_bytes;
};

/* `run` gets each launch that has passed the checks, on the launching thread with no lock held, and returns 0
 * unless it failed. With no runner, nothing runs. */
void hip_double_set_runner(int (*run)(const HipDoubleLaunch*));

/* Makes the next call of one function fail with a hipError_t. */
void hip_double_fail(const char* function, int error);

/* Between these two, the stream's launches and memsets are recorded in a graph. */
void hip_double_begin_capture(void* stream);
void* hip_double_end_capture(void* stream); /* null if a call has broken the capture */
int hip_double_replay(void* graph);
void hip_double_destroy_graph(void* graph);

/* The flags that memory was allocated with, or -1. */
long hip_double_flags_of(const void* memory);

/* How many allocations, opened handles, events and streams are alive. */
int hip_double_live_objects();

/* How many events the stream has been made to wait for. */
int hip_double_waits_of(void* stream);
}
