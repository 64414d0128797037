// What ranks tell each other, on every back end.
//
// Calls are numbered by an epoch, and use one of two sets of buffers by its parity. In each call a rank
// publishes a header and waits for every peer's. A peer that has published epoch e + 1 has finished e, so
// the buffers of e are free by e + 2 with no barrier of their own. tests/comm/model.pml checks this.
#pragma once

#include "core/host_device.h"

namespace sennit::comm {

inline constexpr int kMaxRanks = 8;
inline constexpr uint32_t kMaxRegions = 256;  // that one rank has registered at a time

enum class Collective : uint8_t { kAllReduce, kAllGather, kReduceScatter, kPostPre };

enum class Algorithm : uint8_t {
  kPushOneShot,  // data goes to every peer, in packets that carry the epoch
  kPushTwoShot,  // it goes to its owner, and the owner's sum to every peer
  kPullOneShot,  // after a flag, every rank reads all its peers' data where it lies
  kPullTwoShot,  // each sums its own share, and after a second flag reads the others'
  kElsewhere,    // headers alone: another library moves the data
};

// A shape in 14 bytes, from which a peer can tell it. shape.h writes and reads one.
struct ShapeCode {
  uint8_t bytes[14];

  bool operator==(const ShapeCode&) const = default;
};

// What all ranks of a call must agree on.
struct alignas(8) Signature {
  ShapeCode shape;    // of x
  uint8_t type_code;  // and its DLDataType
  uint8_t type_bits;
  uint32_t skipped;  // all the empty or abandoned calls before it. On a GPU the kernel fills it in.
  Collective collective;
  Algorithm algorithm;
  uint8_t fused;  // which boundary kernel it runs inside, if any
  uint8_t dim;

  bool operator==(const Signature&) const = default;
};

// Where a rank's input lies. Ranks need not agree on it.
struct Source {
  uint32_t region;  // 0: the staging buffer. Else an id that is never reused, whose low bits are its slot.
  uint32_t offset;
};

struct Header {
  Signature signature;
  Source source;
};

// A peer's registered buffer, as this rank has mapped it.
struct alignas(16) Region {
  const uint8_t* data;
  uint32_t id;
};

enum class Fault : uint32_t {
  kNone,
  kTimeout,      // the ranks did not arrive
  kMismatch,     // the rank made another call
  kOverlap,      // the rank ran two calls at once
  kReleased,     // the rank's input lies in a buffer that is no longer registered
  kInterrupted,  // the rank stopped waiting
  kUnordered,    // the rank gave up a call at no known place among its graphs' replays
};

// The first fault of a communicator is one word, which is never cleared.
SENNIT_INLINE constexpr uint32_t fault_word(Fault fault, uint32_t rank_mask) {
  return static_cast<uint32_t>(fault) << kMaxRanks | rank_mask;
}
SENNIT_INLINE constexpr Fault fault_of(uint32_t word) { return static_cast<Fault>(word >> kMaxRanks); }

// What the host learns of it. The headers are set for a mismatch, before the word.
struct Report {
  uint32_t fault;
  Header ours;
  Header theirs;
};

// A tensor as one shard for each rank, each of `bytes` in rows of `row_bytes`. For a tensor that is the
// same for every rank, `step` is 0.
struct Shards {
  uint8_t* data;
  uint32_t bytes;
  uint32_t row_bytes;
  uint32_t step;  // from a shard's row to the next shard's
  uint64_t pitch;

  [[nodiscard]] SENNIT_INLINE uint32_t row_of(uint32_t byte) const {
    return row_bytes == bytes ? 0 : byte / row_bytes;
  }

  [[nodiscard]] SENNIT_INLINE uint8_t* at(int shard, uint32_t row, uint32_t column) const {
    return data + row * pitch + uint64_t{step} * shard + column;
  }

  // The same layout in other memory.
  [[nodiscard]] SENNIT_INLINE Shards in(const uint8_t* other) const {
    return {const_cast<uint8_t*>(other), bytes, row_bytes, step, pitch};
  }
};

struct Range {
  uint32_t first;
  uint32_t last;  // one past

  // The index-th run of `length` within it, which is empty past the end.
  [[nodiscard]] SENNIT_INLINE Range run(uint32_t index, uint32_t length) const {
    const uint32_t begin = first + index * length < last ? first + index * length : last;
    return {begin, begin + length < last ? begin + length : last};
  }

  // What `rank` sums in the first shot of two.
  [[nodiscard]] SENNIT_INLINE Range share(int rank, int world, uint32_t granule) const {
    return run(rank, round_up(ceil_div<uint32_t>(last - first, world), granule));
  }
};

}  // namespace sennit::comm
