// How the tuned boundary divides its work, and its launch arguments. boundary.cuh and decode.cu explain it.
#pragma once

#include "core/tensor_map.h"
#include "ops/mhc/params.h"

namespace sennit::mhc::sm90 {

inline constexpr int kStreams = 4;
inline constexpr int kOutputs = kStreams * (kStreams + 2);
inline constexpr int kSliceWidth = 256;  // the columns whose weights fit in one block's registers
inline constexpr int kTileTokens = 8;    // the N of one mma
inline constexpr int kHiddenStep = 64;   // the last slice may be short, by whole warps
inline constexpr int kMaxHidden = 65536;
inline constexpr int kMaxWorkUnits = kMaxHidden / kSliceWidth;
inline constexpr int kBandRows = 8;  // of fn, in one mma
inline constexpr int kBands = kOutputs / kBandRows;
inline constexpr int kMaxDecodeTokens = 64;
inline constexpr int kMaxDecodeHidden = 12288;  // a token must fit in shared memory
inline constexpr int kPostWidth = kPostThreads * 8;
inline constexpr int kMaxSoloHidden = 2048;
inline constexpr int kMaxStages = 4;
inline constexpr int kMaxBlocks = 2048;
inline constexpr int kLeastSharedBytes = 99 * 1024;  // what sm_120 gives a block
inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kWeightBytes = kOutputs * kStreams * kSliceWidth * sizeof(float);  // of a slice of fn

// The warps of a block, by role. Two more are the producer and the Sinkhorn warp.
inline constexpr int kConsumerWarps = 8;
inline constexpr int kEpilogueWarps = 6;
inline constexpr int kThreads = (kConsumerWarps + kEpilogueWarps + 2) * 32;
inline constexpr int kSoloWarps = kEpilogueWarps + 1;
inline constexpr int kDecodeThreads = kConsumerWarps * 32;

// Some columns' share of one tile's sums.
struct alignas(16) Sums {
  float products[kTileTokens][kOutputs];
  float squares[kTileTokens];
};

// How a slice's sums travel: the products in pairs, and then the squares twice, which fills the last sector.
inline constexpr int kPackets = kOutputs / 2 + 2;
inline constexpr int kPacketBytes = 16;

// The library's barrier state, as this kernel uses it.
struct State {
  static constexpr uint32_t kEpochLength = 1U << 12U;

  uint64_t arrivals;   // each launch adds kEpochLength in all, so the quotient is the epoch
  uint32_t heartbeat;  // moves while a long work unit does

  // A launch uses the one that its epoch's parity names, and clears the other.
  struct alignas(128) Counters {
    uint32_t claims[kMaxWorkUnits / 32];  // a bit for each work unit
    uint32_t token_ticket;
  } counters[2];
};

// One slice of a tile's inputs.
struct alignas(128) Stage {
  uint16_t residual[kTileTokens][kStreams][kSliceWidth];
  uint16_t x[kTileTokens][kSliceWidth];
  float comb_mix[kTileTokens][kStreams][kStreams];
  float post_mix[kTileTokens][kStreams];
};

struct Barriers {
  uint64_t tile_loaded[kMaxStages];
  uint64_t sums_free;
  uint64_t sums_ready;
  uint64_t unit_found;
  uint64_t fn_loaded;        // once, for the block's first work unit
  uint64_t head_start_over;  // likewise
  uint64_t token_loaded[2];
  uint64_t weights_ready;
  uint64_t token_ready;
  uint64_t norm_weight_loaded;  // once, for solo warps
};

// What one warp tells others.
struct Mailbox {
  alignas(16) float weights[kStreams];
  float warp_squares[kEpilogueWarps];
  uint32_t next_token[2];  // alternately
  uint32_t newest_token;   // only ever accessed atomically
  uint32_t unit;
  bool more_tiles;
  uint64_t tag;  // the epoch, from the first solo warp
};

// The softmax of tokens whose Sinkhorn iterations are still to come, one for each lane.
struct Backlog {
  float shares[kStreams * kStreams][32 + 1];  // padded against bank conflicts
  uint32_t tokens[32];
};

// What a solo warp has beside its slot.
struct alignas(16) Desk {
  float mixes[kStreams + 1][kStreams];
  uint64_t loaded;  // a barrier
  Backlog backlog;
};

// None of this changes a result's bits.
struct Plan {
  int32_t blocks;
  int32_t shared_bytes;
  int32_t slices;
  int32_t groups;    // the work units of each slice
  int32_t arrivals;  // the warps that read the epoch
  int32_t stages;
  int32_t slots;          // 1 or 2, or one for each solo warp that works
  int32_t cached_slices;  // of a slot. The epilogue fetches the rest of a longer row each time it needs it.
  int32_t cached_columns;
  int32_t lead;         // how many tokens a work unit may run ahead of its block's newest
  int32_t stages_fn;    // whether the first work unit's weights pass through the slots
  int32_t one_pass;     // whether the epilogue awaits the weights first, and then makes R and u together
  int32_t loads_early;  // whether a solo warp loads a token before its sums have come
  int32_t desks;        // where the solo warps' lie, in bytes
};

// The start of a block's shared memory. The stages follow, then the slots of the tokens that the epilogue
// has in hand, then the norm's weight, and then any desks. A slot has the streams, which R replaces, and x,
// which u replaces.
struct alignas(128) Shared {
  Sums warp_sums[kConsumerWarps];
  alignas(16) float mixes[2][kStreams + 1][kStreams];  // of each slot: comb_mix, then post_mix
  Backlog backlog;
  Mailbox mailbox;
  Barriers barriers;

  SENNIT_INLINE Stage* stages() { return reinterpret_cast<Stage*>(this + 1); }
  SENNIT_INLINE Desk* desks(const Plan& plan) {
    return reinterpret_cast<Desk*>(reinterpret_cast<uint8_t*>(this) + plan.desks);
  }
};

struct Arguments {
  TensorMap residual;  // [T n, H] and [T, H], in the tiles of a Stage
  TensorMap x;
  Params call;
  State* state;
  uint32_t* timeout_flag;
  uint64_t timeout_ns;
  Plan plan;
  void* packets;          // where each token's sums meet: see exchange.cuh
  uint32_t packet_pitch;  // in bytes

  [[nodiscard]] SENNIT_INLINE uint32_t tiles() const { return ceil_div<uint32_t>(call.tokens, kTileTokens); }
  [[nodiscard]] SENNIT_INLINE uint32_t work_units() const { return plan.groups * plan.slices; }
};

}  // namespace sennit::mhc::sm90
