// What a running lane can ask of the emulator. Kernels are compiled with this, so it has no C++ library.
#pragma once

#include <stdint.h>

namespace emulator {

struct Position {
  uint32_t thread;
  uint32_t block;
  uint32_t threads;
  uint32_t blocks;
  const void* argument;
};

// Of the lane that is running.
extern const Position* position;

// Waits for every wave of the block that has not ended.
void barrier();

// Waits for the wave's other lanes, which must all come with the same `combine`. That is called once, with
// each lane's record, or null for a lane that has ended or does not exist.
using Combine = void (*)(void* const* records, int lanes);
void exchange(Combine combine, void* record);

// Atomic accesses let others run first. A wave that only reads, while nothing changes, is stuck.
void before_read();
void before_write();
void note_change();

// It stands still until every wave is stuck.
uint64_t nanoseconds();

// Ends the run with an error.
[[noreturn]] void fail(const char* what);

// instructions.cpp
uint64_t ballot(bool vote);
uint32_t read_lane(uint32_t value, uint32_t source);
uint32_t read_first_lane(uint32_t value);
void wave_barrier();

enum class Format { kBf16, kFp16, kE4m3, kE5m2, kE4m3Fnuz, kE5m2Fnuz };

extern "C" float from_fp8(Format format, uint8_t code);
extern "C" uint8_t to_fp8(Format format, float value);

// sums[16, 16] += a[16, depth] b[depth, 16], from this lane's registers: an MFMA at 64 lanes, a WMMA at 32.
struct Product {
  int depth;
  Format a_format;
  Format b_format;
  const void* a;
  const void* b;
  float* sums;
};
void multiply(Product product);

}  // namespace emulator
