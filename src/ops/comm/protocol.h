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

enum class Collective : uint8_t { kAllReduce, kAllGather, kReduceScatter, kPostPre, kPostPreSharded };

enum class Algorithm : uint8_t {
  kPushOneShot,  // data goes to every peer, in packets that carry the epoch
  kPushTwoShot,  // it goes to its owner, and the owner's sum to every peer
  kPullOneShot,  // after a flag, every rank reads all its peers' data where it lies
  kPullTwoShot,  // each sums its own share, and after a second flag reads the others'
  kElsewhere,    // headers alone: another library moves the data
};

// Which boundary kernel an exchange runs inside. Each has its own order of sums.
enum class Fused : uint8_t { kNone, kSm90, kPortable };

// The forms of y that a sharded boundary gathers.
struct Gathered {
  uint8_t y : 1;
  uint8_t packed_scales : 1;
  uint8_t column_major_scales : 1;
  uint8_t quant : 5;  // an mhc::Quant

  bool operator==(const Gathered&) const = default;
};

// A shape in 13 bytes, from which a peer can tell it. shape_code.h writes and reads one.
struct ShapeCode {
  uint8_t bytes[13];

  bool operator==(const ShapeCode&) const = default;
};

// What all ranks of a call must agree on.
struct alignas(8) Signature {
  ShapeCode shape;  // of x, or for a gather of unequal parts of its result
  Gathered gathered;
  uint8_t type_code;  // x's DLDataType
  uint8_t type_bits;
  uint32_t skipped;  // all the empty or abandoned calls before it. On a GPU the kernel fills it in.
  Collective collective;
  Algorithm algorithm;
  Fused fused;
  uint8_t dim;
  uint32_t sizes[kMaxRanks];  // each rank's length along it. All are 0 if they are equal.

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

// Some bytes of a tensor, in rows of `row_bytes`.
struct Shard {
  uint8_t* data;
  uint32_t bytes;
  uint32_t row_bytes;
  uint64_t pitch;

  SENNIT_INLINE static Shard dense(const void* data, uint32_t bytes) {
    return {static_cast<uint8_t*>(const_cast<void*>(data)), bytes, bytes, bytes};
  }

  [[nodiscard]] SENNIT_INLINE uint32_t row_of(uint32_t byte) const {
    return row_bytes == bytes ? 0 : byte / row_bytes;
  }
  [[nodiscard]] SENNIT_INLINE uint8_t* at(uint32_t row, uint32_t column) const {
    return data + row * pitch + column;
  }
  [[nodiscard]] SENNIT_INLINE uint32_t units(uint32_t unit_bytes) const {
    return ceil_div(bytes, unit_bytes);
  }
};

// A call's two tensors. A reduction sums a rank's shard of every `whole` into that rank's `own`, and a gather
// copies each rank's `own` to its shard of every `whole`. In an all-reduce each shard is the whole.
struct Operands {
  struct Cut {
    uint64_t offset;
    uint32_t bytes;
    uint32_t row_bytes;
  };

  Shard own;
  Shard in_whole;  // this rank's shard
  uint8_t* whole;
  uint64_t pitch;
  uint32_t largest;  // shard, in bytes
  uint32_t step;     // from one shard to the next if they are alike, and else 0
  Cut cuts[kMaxRanks];

  [[nodiscard]] SENNIT_INLINE Shard shard(int rank) const { return shard_in(whole, rank); }

  // These two are in another tensor that is laid out like `whole`.
  [[nodiscard]] SENNIT_INLINE Shard own_shard_in(const uint8_t* other) const {
    return {const_cast<uint8_t*>(other) + (in_whole.data - whole), in_whole.bytes, in_whole.row_bytes, pitch};
  }
  [[nodiscard]] SENNIT_INLINE Shard shard_in(const uint8_t* other, int rank) const {
    const Cut& cut = cuts[rank];
    return {const_cast<uint8_t*>(other) + cut.offset, cut.bytes, cut.row_bytes, pitch};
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

  [[nodiscard]] SENNIT_INLINE Range below(uint32_t end) const { return {first, last < end ? last : end}; }

  // What `rank` sums in the first shot of two.
  [[nodiscard]] SENNIT_INLINE Range share(int rank, int world, uint32_t granule) const {
    return run(rank, round_up(ceil_div<uint32_t>(last - first, world), granule));
  }
};

}  // namespace sennit::comm
