#include "ops/mhc/sm90/plan.h"

#include <algorithm>

namespace sennit::mhc::sm90 {
namespace {

constexpr int kRowBytes = kSliceWidth * sizeof(uint16_t);  // of a slice
constexpr int kSlotBytes = (kStreams + 1) * kRowBytes;
constexpr int kStageBytes = sizeof(Stage);
constexpr int kLeastStages = 2;

static_assert(2 * kMaxBlocks <= State::kEpochLength);

// Inputs that may wait in L2 for the epilogue. On an H100, a third more begin to be read from DRAM twice.
constexpr int kLeadBytes = 10 << 20;

// One pass spares the epilogue instructions, but a token cannot start before its sums have come. So it wants
// a queue of tokens. Longer rows than these take 2% longer with it on an H100.
constexpr int kLeastOnePassTokens = 3;  // for each block
constexpr int kMostOnePassSlices = 20;

// Of the rows that solo warps have in hand, over all blocks.
constexpr int kMostSoloBytes = 14 << 20;

// With longer rows and more inputs than these, a token that waits for its sums may find its own gone from L2.
constexpr int kMostLateSlices = 4;
constexpr int64_t kMostLateBytes = 40 << 20;

constexpr int kDecodeSliceBytes = kSlotBytes + 2 * kRowBytes;  // with the norm's weight in fp32
static_assert(sizeof(Shared) + kMaxDecodeHidden / kSliceWidth * kDecodeSliceBytes <= kMaxSharedBytes);

// Past this, an SM is left with 28 KB of L1.
constexpr int kRoomySharedBytes = 195 * 1024;

// Of a slice.
int norm_bytes_of(const Params& p) {
  return p.norm_weight == nullptr ? 0 : p.norm_type == Type::kFloat32 ? 2 * kRowBytes : kRowBytes;
}

int slices_of(int64_t hidden) { return static_cast<int>(ceil_div<int64_t>(hidden, kSliceWidth)); }

// The work units and the blocks.
Plan grid_of(const Params& p, const Room& room) {
  Plan made{};
  made.slices = slices_of(p.hidden);
  made.groups =
      std::clamp(std::min(room.blocks, kMaxWorkUnits) / made.slices, 1, ceil_div(p.tokens, kTileTokens));
  made.blocks = std::min({room.blocks, made.groups * made.slices + p.tokens, kMaxBlocks});
  made.arrivals = made.blocks + std::min(made.blocks, p.tokens);
  return made;
}

// Once the slots are known. The stages get what those and any desks leave.
Plan completed(Plan made, const Params& p, const Room& room, int desks) {
  const int cache_bytes = made.cached_slices * (made.slots * kSlotBytes + norm_bytes_of(p));
  const int desk_bytes = desks * static_cast<int>(sizeof(Desk));
  const int taken = static_cast<int>(sizeof(Shared)) + cache_bytes + desk_bytes;
  made.stages = std::min({room.stages, ceil_div(ceil_div(p.tokens, kTileTokens), made.groups),
                          (room.shared_bytes - taken) / kStageBytes});
  made.shared_bytes = taken + made.stages * kStageBytes;
  made.desks = made.shared_bytes - desk_bytes;
  made.cached_columns = std::min(p.hidden, made.cached_slices * kSliceWidth);
  made.stages_fn = static_cast<int32_t>(made.shared_bytes > kRoomySharedBytes && cache_bytes >= kWeightBytes);

  // With one slot, a block learns of its next token only when that is about to be needed.
  made.lead = std::max(kLeadBytes / (made.slices * kSlotBytes), made.slots == 1 ? made.blocks : 0);
  // Where work units run in turn, no token is finished before the last of them.
  if (made.groups * made.slices > made.blocks) made.lead = p.tokens;
  return made;
}

}  // namespace

Plan plan(const Params& p, const Room& room) {
  Plan made = grid_of(p, room);
  const int norm_bytes = norm_bytes_of(p);
  const int for_tokens = room.shared_bytes - static_cast<int>(sizeof(Shared)) - kLeastStages * kStageBytes;
  made.slots = p.tokens > made.blocks && made.slices * (2 * kSlotBytes + norm_bytes) <= for_tokens ? 2 : 1;
  made.cached_slices = std::min(made.slices, for_tokens / (made.slots * kSlotBytes + norm_bytes));
  made.one_pass = static_cast<int32_t>(made.slots == 2 && made.slices <= kMostOnePassSlices &&
                                       p.tokens > kLeastOnePassTokens * made.blocks);
  return completed(made, p, room, 0);
}

Plan solo_plan(const Params& p, const Room& room) {
  Plan made = grid_of(p, room);
  const int token_bytes = made.slices * kSlotBytes;
  const int for_tokens = room.shared_bytes - static_cast<int>(sizeof(Shared)) - kLeastStages * kStageBytes -
                         made.slices * norm_bytes_of(p);
  made.slots = std::min({kSoloWarps, ceil_div(p.tokens, made.blocks),
                         std::max(kMostSoloBytes / (made.blocks * token_bytes), 1),
                         for_tokens / (token_bytes + static_cast<int>(sizeof(Desk)))});
  made.cached_slices = made.slices;
  // Loading early also spares a lone token a trip to L2. Other batches take 2% longer with it.
  const bool outgrows_l2 = made.slices > kMostLateSlices && int64_t{p.tokens} * token_bytes > kMostLateBytes;
  made.loads_early = static_cast<int32_t>(outgrows_l2 || p.tokens <= made.blocks * made.slots);
  return completed(made, p, room, made.slots);
}

int64_t packet_bytes(int64_t hidden) { return int64_t{slices_of(hidden)} * kPackets * kPacketBytes; }

bool packets_fit_in_row(int64_t hidden) { return packet_bytes(hidden) <= hidden; }

size_t workspace_size(int64_t tokens, int64_t hidden) {
  const int64_t decoded = hidden <= kMaxDecodeHidden ? std::min<int64_t>(tokens, kMaxDecodeTokens) : 0;
  return (packets_fit_in_row(hidden) ? decoded : tokens) * packet_bytes(hidden);
}

int decode_blocks(int64_t tokens, int64_t hidden) {
  return static_cast<int>(ceil_div<int64_t>(tokens, kTileTokens) * kBands * slices_of(hidden) + tokens);
}

int most_decode_hidden(int shared_bytes) {
  return std::min(kMaxDecodeHidden,
                  (shared_bytes - static_cast<int>(sizeof(Shared))) / kDecodeSliceBytes * kSliceWidth);
}

Plan decode_plan(const Params& p) {
  Plan made{};
  made.blocks = made.arrivals = decode_blocks(p.tokens, p.hidden);
  made.slices = made.cached_slices = slices_of(p.hidden);
  made.cached_columns = p.hidden;
  made.groups = (made.blocks - p.tokens) / made.slices;
  made.slots = 1;
  made.lead = p.tokens;
  const int token_bytes = made.slices * (kSlotBytes + norm_bytes_of(p));
  made.shared_bytes = static_cast<int>(sizeof(Shared)) + std::max(token_bytes, kWeightBytes / kBands);
  return made;
}

}  // namespace sennit::mhc::sm90
