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

// Past this, an SM is left with 28 KB of L1.
constexpr int kRoomySharedBytes = 195 * 1024;

}  // namespace

Plan plan(const Params& p, const Room& room) {
  const int slices = p.hidden / kSliceWidth;
  const int tiles = ceil_div(p.tokens, kTileTokens);
  const int groups = std::clamp(std::min(room.blocks, kMaxWorkUnits) / slices, 1, tiles);
  const int blocks = std::min({room.blocks, groups * slices + p.tokens, int{State::kEpochLength / 2}});

  const int norm_bytes = p.norm_weight == nullptr        ? 0
                         : p.norm_type == Type::kFloat32 ? 2 * kRowBytes
                                                         : kRowBytes;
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
          .stages = stages,
          .slots = slots,
          .cached_slices = cached_slices,
          // Where work units run in turn, no token is finished before the last of them.
          .lead = groups * slices > blocks ? p.tokens : lead,
          .stages_fn = static_cast<int32_t>(shared_bytes > kRoomySharedBytes && cache_bytes >= kWeightBytes)};
}

}  // namespace sennit::mhc::sm90
