// A copy of 16 bytes to shared memory that runs under other work.
#pragma once

#include "gpu/memory.cuh"

namespace sennit::gpu {

// Where a copy reads: `line` strides past `first`, but no more than `last_line`.
struct LineAddress {
  const uint8_t* first;
  uint32_t line;
  uint32_t last_line;
  uint32_t stride;
};

// Call start and commit_copies, and later finish and wait_for_copies. AMD's copy waits in registers
// meanwhile.
class StagedCopy {
 public:
#ifdef SENNIT_AMD
  SENNIT_DEVICE void start(Words& /*shared*/, LineAddress from) {
    words_ = bits_as<Raw<16>>(load(from.first + uint64_t{min(from.line, from.last_line)} * from.stride));
  }

  SENNIT_DEVICE void finish(Words& shared) const { shared = bits_as<Words>(words_); }

 private:
  Raw<16> words_{};
#else
  // Left to itself, the compiler keeps each line's offset in registers across a loop, and spills.
  SENNIT_DEVICE void start(Words& shared, LineAddress from) {
    asm("{ .reg .b32 line; min.u32 line, %1, %2; mad.wide.u32 %0, line, %3, %0; }"
        : "+l"(from.first)
        : "r"(from.line), "r"(from.last_line), "r"(from.stride));
    copy_async(&shared, from.first);
  }

  SENNIT_DEVICE void finish(Words& /*shared*/) const {}
#endif
};

}  // namespace sennit::gpu
