#include "ops/mhc/sm90/plan.h"

#include <algorithm>

namespace sennit::mhc::sm90 {
namespace {

constexpr int kRowBytes = kSliceWidth * sizeof(uint16_t);  // of a slice
constexpr int kSlotBytes = (kStreams + 1) * kRowBytes;
constexpr int kStageBytes = sizeof(Stage);
constexpr int kLeastStages = 2;

// Inputs that may wait in L2 for the epilogue. On an H100, a third more begin to be read from DRAM twice.
constexpr int kLeadBytes = 10 << 20;

static_assert(sizeof(Shared) + kMaxDecodeHidden / kSliceWidth * (kSlotBytes + 2 * kRowBytes) <=
              kMaxSharedBytes);

// Past this, an SM is left with 28 KB of L1.
constexpr int kRoomySharedBytes = 195 * 1024;

// Of a slice.
int norm_bytes_of(const Params& p) {
  return p.norm_weight == nullptr ? 0 : p.norm_type == Type::kFloat32 ? 2 * kRowBytes : kRowBytes;
}

}  // namespace

Plan plan(const Params& p, const Room& room) {
  const int slices = p.hidden / kSliceWidth;
  const int tiles = ceil_div(p.tokens, kTileTokens);
  const int groups = std::clamp(std::min(room.blocks, kMaxWorkUnits) / slices, 1, tiles);
  const int blocks = std::min({room.blocks, groups * slices + p.tokens, int{State::kEpochLength / 2}});

  const int norm_bytes = norm_bytes_of(p);
  const int spare = room.shared_bytes - static_cast<int>(sizeof(Shared));
  const int for_tokens = spare - kLeastStages * kStageBytes;
  const int slots = p.tokens > blocks && slices * (2 * kSlotBytes + norm_bytes) <= for_tokens ? 2 : 1;
  const int cached_slices = std::min(slices, for_tokens / (slots * kSlotBytes + norm_bytes));
  const int cache_bytes = cached_slices * (slots * kSlotBytes + norm_bytes);
  const int stages = std::min({room.stages, ceil_div(tiles, groups), (spare - cache_bytes) / kStageBytes});
  const int shared_bytes = static_cast<int>(sizeof(Shared)) + stages * kStageBytes + cache_bytes;

  // With one slot, a block learns of its next token only when that is about to be needed.
  const int lead = std::max(kLeadBytes / (slices * kSlotBytes), slots == 1 ? blocks : 0);
  return {.blocks = blocks,
          .shared_bytes = shared_bytes,
          .slices = slices,
          .groups = groups,
          .arrivals = blocks + std::min(blocks, p.tokens),
          .stages = stages,
          .slots = slots,
          .cached_slices = cached_slices,
          // Where work units run in turn, no token is finished before the last of them.
          .lead = groups * slices > blocks ? p.tokens : lead,
          .stages_fn = static_cast<int32_t>(shared_bytes > kRoomySharedBytes && cache_bytes >= kWeightBytes)};
}

int decode_blocks(int64_t tokens, int64_t hidden) {
  return static_cast<int>(ceil_div<int64_t>(tokens, kTileTokens) * kBands * (hidden / kSliceWidth) + tokens);
}

size_t decode_workspace_size(int64_t tokens, int64_t hidden) {
  const int64_t slices = hidden <= kMaxDecodeHidden ? hidden / kSliceWidth : 0;
  return std::min<int64_t>(tokens, kMaxDecodeTokens) * slices * kPackets * kPacketBytes;
}

Plan decode_plan(const Params& p) {
  const int slices = p.hidden / kSliceWidth;
  const int blocks = decode_blocks(p.tokens, p.hidden);
  const int token_bytes = slices * (kSlotBytes + norm_bytes_of(p));
  return {.blocks = blocks,
          .shared_bytes = static_cast<int>(sizeof(Shared)) + std::max(token_bytes, kWeightBytes / kBands),
          .slices = slices,
          .groups = (blocks - p.tokens) / slices,
          .arrivals = blocks,
          .stages = 0,
          .slots = 1,
          .cached_slices = slices,
          .lead = p.tokens,
          .stages_fn = 0};
}

}  // namespace sennit::mhc::sm90
