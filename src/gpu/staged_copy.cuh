// A copy of 16 bytes to shared memory that runs under other work.
#pragma once

#include "gpu/memory.cuh"

namespace sennit::gpu {

// Call start, commit_copies, and later finish and wait_for_copies. If it is not `wanted`, nothing is read
// and the shared memory may come to hold anything. AMD's copy waits in registers meanwhile.
class StagedCopy {
 public:
#ifdef SENNIT_AMD
  SENNIT_DEVICE void start(Words& /*shared*/, const void* global, bool wanted) {
    if (wanted) words_ = bits_as<Raw<16>>(load(global));
  }
  SENNIT_DEVICE void finish(Words& shared) const { shared = bits_as<Words>(words_); }

 private:
  Raw<16> words_{};
#else
  SENNIT_DEVICE void start(Words& shared, const void* global, bool wanted) {
    if (wanted) copy_async(&shared, global);
  }
  SENNIT_DEVICE void finish(Words& /*shared*/) const {}
#endif
};

}  // namespace sennit::gpu
