// The rules come from timings on an H100.
#include "ops/mhc/portable/plan.h"

#include <algorithm>
#include <bit>

#include "core/tensor.h"

namespace sennit::mhc::portable {
namespace {

constexpr int kFewTokens = 256;

int panels_of(Type type, int64_t hidden) {
  return static_cast<int>(ceil_div<int64_t>(hidden * type_bytes(type), kPanelBytes));
}

// Slices of one panel spread a small batch over more blocks. They take twice the workspace, and keep the
// order of the sums only up to two batches of them.
int panels_in_slice(int64_t tokens, int panels) {
  return tokens <= kFewTokens && panels <= 2 * kBatchSlices ? 1 : 2;
}

// How often the blocks must all take a slice.
int64_t waves_of(const Params& p, int tiles, int slices, int blocks) {
  return ceil_div<int64_t>(int64_t{ceil_div(p.tokens, tiles * kTileTokens)} * slices, blocks);
}

// The tiles of a group share the loading of their weights, which takes about half as long as one of them.
int tiles_in_group(const Params& p, int slices, int blocks) {
  const auto cost = [&](int tiles) { return waves_of(p, tiles, slices, blocks) * (2 * tiles + 1); };
  int best = 1;
  for (int tiles = 2; tiles <= kMaxTiles && tiles * kTileTokens * most_sums(p.streams) <= kGroupSums;
       ++tiles) {
    if (cost(tiles) < cost(best)) best = tiles;
  }
  return best;
}

// A collapse that comes too soon waits, and one that comes too late reads DRAM. A short launch rather gets
// all of its mixing under way.
int lag_of(int64_t waves, int groups, int slices, int blocks) {
  const int slices_ahead = waves <= 4 ? blocks * 11 / 10 : blocks * 4 / 5;
  return waves <= 2 ? groups : std::clamp(ceil_div(slices_ahead, slices), 1, groups);
}

// The fewest that hold a row. It follows from the shape alone, since it orders the sum for the norm.
int threads_in_team(int panels) {
  constexpr unsigned kWidestWarp = 64;
  const unsigned needed = ceil_div(panels * kPanelBytes / 16, kHeld);
  return static_cast<int>(std::clamp<unsigned>(std::bit_ceil(needed), kWidestWarp, kThreads));
}

}  // namespace

Schedule plan(const Params& p, int sm_count, uint32_t inputs) {
  const int blocks = kBlocksPerSm * sm_count;
  const int panels = panels_of(p.type, p.hidden);
  const int slice_panels = panels_in_slice(p.tokens, panels);
  const int slices = ceil_div(panels, slice_panels);
  const int tiles = tiles_in_group(p, slices, blocks);
  const int group_tokens = std::min(tiles * kTileTokens, p.tokens);
  const int groups = ceil_div(p.tokens, group_tokens);

  const int team_threads = threads_in_team(panels);
  const int teams = kThreads / team_threads;
  const int run_tokens = p.tokens <= blocks * teams ? teams : 2 * teams;
  const int runs = p.fn == nullptr ? 0 : ceil_div(group_tokens, run_tokens);
  const bool idle_blocks = 2 * ceil_div(p.tokens, run_tokens) <= blocks;
  const int sinkhorns = p.new_comb_mix != nullptr && idle_blocks ? runs : 0;

  Schedule schedule{
      .blocks = 0,
      .inputs = inputs,
      .groups = static_cast<uint32_t>(groups),
      .lag = static_cast<uint32_t>(lag_of(waves_of(p, tiles, slices, blocks), groups, slices, blocks)),
      .slices = static_cast<uint32_t>(slices),
      .sinkhorns = static_cast<uint32_t>(sinkhorns),
      .collapses = static_cast<uint32_t>(runs),
      .group_tokens = group_tokens,
      .run_tokens = run_tokens,
      .slice_panels = slice_panels,
      .team_threads = team_threads};
  // Tasks that can each have an SM should not share one.
  const bool sparse = int64_t{groups} * std::max(slices, sinkhorns + runs) <= sm_count;
  schedule.blocks = std::min<uint32_t>(sparse ? sm_count : blocks, schedule.tasks());
  return schedule;
}

size_t workspace_size(Type type, int64_t tokens, int64_t streams, int64_t hidden) {
  const int panels = panels_of(type, hidden);
  const auto slices = [&](int64_t count) {
    return round_up<int64_t>(count, 4) * ceil_div(panels, panels_in_slice(count, panels));
  };
  const auto most =
      static_cast<size_t>(std::max(slices(tokens), slices(std::min<int64_t>(tokens, kFewTokens))));
  return most * most_sums(static_cast<int>(streams)) * sizeof(float);
}

}  // namespace sennit::mhc::portable
