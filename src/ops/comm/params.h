// The memory that GPU ranks share, and the collective kernels' arguments.
#pragma once

#include "ops/comm/protocol.h"
#include "ops/mhc/portable/params.h"
#include "ops/mhc/sm90/params.h"

namespace sennit::comm {

inline constexpr int kWorkers = 256;     // the threads of a block that move data
inline constexpr int kHeaderLanes = 32;  // and those that exchange headers: a warp, or half a wave
inline constexpr int kThreads = kWorkers + kHeaderLanes;
inline constexpr uint32_t kMaxChunks = 512;  // a block takes one
inline constexpr uint32_t kPacketBytes = 8;  // of data
inline constexpr uint32_t kPieceBytes = 16;  // what a thread pulls at a time
inline constexpr uint32_t kInboxPackets = 1U << 19U;
inline constexpr uint32_t kSpanPackets = 32;  // owners take turns by this many, a warp's worth

// Each word is 4 bytes of data under the epoch. A word is written whole, so data needs no flag or fence.
struct alignas(16) Packet {
  uint64_t words[2];
};

// Written by peers and read by its own rank, so that polling crosses no link. Only a sharded boundary's y
// goes the other way: see portable/records.cuh.
struct alignas(128) Inbox {
  Packet headers[kMaxRanks][8];  // a line for each sender
  Packet flags[2][kMaxChunks][kMaxRanks];
  Packet data[kInboxPackets];
};

// The start of a rank's shared memory, zero when made. Two staging buffers and a scratch buffer follow.
struct alignas(256) Window {
  uint64_t tickets;  // see portable/epoch.cuh
  uint64_t skipped;  // counted on the stream, so that a replay sees the empty calls before it
  alignas(128) uint32_t fault;
  alignas(256) uint64_t roll;  // see sm90/roll_call.cuh
  alignas(128) uint64_t name;  // this and the next are for comm_probe
  uint64_t echoes[kMaxRanks];
  alignas(128) Region regions[kMaxRanks][kMaxRegions];
  Inbox inboxes[2];
};

struct Channel {
  Window* windows[kMaxRanks];
  Report* report;  // in host memory
  uint64_t timeout_ns;
  Header header;
  uint32_t buffer_bytes;
  uint32_t nonce;  // tells apart two launches that wrongly overlap, never two runs of one
  int32_t rank;
  int32_t world;

  [[nodiscard]] SENNIT_INLINE uint8_t* buffer(int owner, uint32_t index) const {
    return reinterpret_cast<uint8_t*>(windows[owner] + 1) + uint64_t{index} * buffer_bytes;
  }
  [[nodiscard]] SENNIT_INLINE uint8_t* staging(int owner, uint32_t epoch) const {
    return buffer(owner, epoch % 2);
  }
  [[nodiscard]] SENNIT_INLINE uint8_t* scratch() const { return buffer(rank, 2); }
};

// Deals spans to ranks in turn. A GPU divides slowly, so this multiplies by a reciprocal.
struct Owners {
  static constexpr uint32_t kShift = 18;
  static_assert(kInboxPackets / kSpanPackets * kMaxRanks < 1U << kShift, "the quotients must be exact");

  uint32_t pitch;  // the packets that one rank owns, at most
  uint32_t reciprocal;

  SENNIT_INLINE static constexpr Owners of(uint32_t packets, uint32_t world) {
    return {ceil_div(packets, kSpanPackets * world) * kSpanPackets, ceil_div(1U << kShift, world)};
  }

  // How often every rank has had its turn before this packet.
  [[nodiscard]] SENNIT_INLINE constexpr uint32_t round_of(uint32_t packet) const {
    return packet / kSpanPackets * reciprocal >> kShift;
  }
};

struct Params {
  Channel channel;
  Type type;
  uint32_t units;        // the packets or pieces of the largest shard
  uint32_t chunk_units;  // of a chunk
  uint32_t chunks;
  Owners owners;  // for a two-shot push
  Operands operands;

  [[nodiscard]] SENNIT_INLINE Range chunk(uint32_t index) const {
    return Range{0, units}.run(index, chunk_units);
  }
};

// Of numbers below 2^20, for which it takes fewer instructions than a Divisor.
struct SmallDivisor {
  static constexpr uint32_t kShift = 31;

  uint32_t value;
  uint32_t reciprocal;

  static constexpr SmallDivisor of(uint32_t value) { return {value, ceil_div(1U << kShift, value)}; }

  [[nodiscard]] SENNIT_INLINE constexpr uint32_t into(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * reciprocal >> kShift);
  }
};

// How a sharded boundary's y travels. A token's record has three sections of whole pieces: its y, its y_fp8,
// and its scales, each of which takes half a piece. A warp receives one segment of a section at a time.
struct Records {
  static constexpr uint32_t kMostPacketSegment = 256;  // in pieces
  static constexpr uint32_t kMostStagedSegment = 512;
  enum : int { kY, kFp8, kScales, kSections };

  struct Section {
    uint8_t* rows;   // for all tokens. Scales go by `y_scale`.
    uint32_t first;  // of its pieces, in a record
    uint32_t pieces;
    uint32_t first_segment;
  };

  uint32_t staged;
  uint32_t first;   // where they start: a packet of an inbox, or a piece of a staging buffer
  uint32_t pieces;  // from one record to the next
  Section sections[kSections];
  mhc::PlainScales y_scale;
  uint32_t groups;  // of the cast
  uint32_t scales_are_bytes;
  uint32_t first_tokens[kMaxRanks + 1];

  uint32_t most_tokens;  // of a rank

  // Ranks may differ in the rest.
  uint32_t segment_pieces;
  uint32_t quiet;         // whether so many warps await packets that each polls only one
  SmallDivisor segments;  // of a record
  SmallDivisor peers;
  uint32_t all_segments;  // with those of the tokens that a peer has fewer than the busiest rank
  uint32_t receivers;     // the blocks of the Hopper boundary that take them
};

// A sharded boundary's two exchanges.
struct ShardedExchange {
  Params scatter;       // in pieces. Ranks may differ in their chunks.
  uint32_t term_pitch;  // from one sender's packets to the next's. It is 0 for a pair.
  uint32_t first_sum;   // the packet from which the Hopper boundary takes a pushed x
  uint32_t flags;       // 0 unless x is pulled. Each stands for the same pieces on every rank.
  uint32_t chunk_flags;
  Records records;
};

struct SkipParams {
  Channel channel;
  uint64_t calls;
};

struct SpoilParams {
  Channel channel;
  uint8_t* data;
  uint64_t bytes;
};

struct ProbeParams {
  Window* windows[kMaxRanks];  // null past the last rank
  uint64_t names[kMaxRanks];
  uint32_t* passed;  // in host memory, a word for each rank
  int32_t rank;
};

// The Hopper fused boundary's workers are its epilogue threads. It keeps some shared memory for itself.
inline constexpr int kFusedWorkers = mhc::sm90::kEpilogueWarps * 32;
inline constexpr int kFusedStages = 3;
inline constexpr int kFusedSharedBytes = mhc::sm90::kMaxSharedBytes - 15 * 1024;

struct Sm90FusedParams {
  mhc::sm90::Arguments boundary;
  Params exchange;
};

struct PortableFusedParams {
  mhc::portable::Arguments boundary;  // its x is the exchange's result, and its inputs are the chunks
  Params exchange;
};

struct Sm90ShardedParams {
  mhc::sm90::Arguments boundary;
  ShardedExchange exchange;
};

struct PortableShardedParams {
  mhc::portable::Arguments boundary;
  ShardedExchange exchange;
};

}  // namespace sennit::comm
