// How the groups' rows become tiles, on the device. Block b has tiles b, b + gridDim and so on.
#pragma once

#include "gpu/scan.cuh"
#include "ops/grouped/sm90/shared.cuh"

namespace sennit::grouped::sm90 {

// By the whole block, with a thread for each group. rows_of(g) may read first_rows[g + 1].
template <class RowsOf>
SENNIT_DEVICE void index_groups(const Product& p, Shared& shared, RowsOf rows_of) {
  const int lane = gpu::lane();
  const int warp = gpu::warp();
  if (threadIdx.x == 0) shared.first_rows[0] = shared.first_tiles[0] = 0;
  SENNIT_NO_UNROLL
  for (int first = 0; first <= p.groups; first += kThreads) {
    const int group = first + threadIdx.x;
    const uint32_t rows = group <= p.groups ? rows_of(group) : 0;
    const int2 own{gpu::prefix_sum(rows, lane), gpu::prefix_sum(ceil_div<uint32_t>(rows, kMostRows), lane)};
    if (lane == kLanes - 1) shared.of_warps[warp] = own;
    __syncthreads();
    const int2 earlier = lane < warp ? shared.of_warps[lane] : int2{};
    const int2 before{__reduce_add_sync(gpu::kAllLanes, earlier.x),
                      __reduce_add_sync(gpu::kAllLanes, earlier.y)};
    if (group <= p.groups) {
      shared.first_rows[group + 1] = shared.first_rows[first] + before.x + own.x;
      shared.first_tiles[group + 1] = shared.first_tiles[first] + before.y + own.y;
    }
    __syncthreads();
  }
}

// Of a value under 2^20, by a number that only the device knows.
SENNIT_DEVICE uint32_t divide_small(uint32_t value, uint32_t by) {
  return static_cast<uint32_t>((static_cast<float>(value) + 0.5F) * gpu::reciprocal(static_cast<float>(by)));
}

// A tile as a producer needs it.
struct Job : Tile {
  int group;  // in its layer
  int first_step;
  bool is_alone;  // whether no other tile reads its weights
  int stages;     // 0 if there is nothing to do
};

// For a whole warp. The second layer comes first, and tiles are numbered across before down, so that blocks
// which run together share their rows and their weights.
//
// A narrow kernel splits along K a last wave that would leave half of the blocks idle. That is the only
// wave where few experts are live. Where a tile of the second layer takes as long as several others, its
// block sits out the waves that follow.
class Schedule {
 public:
  SENNIT_DEVICE Schedule(const Product& p, const Shared& shared) : p_(p), shared_(shared) {
    const uint32_t first_layer = gpu::uniform(shared.first_tiles[p.groups]);
    second_layer_ = (gpu::uniform(shared.first_tiles[p.groups + 1]) - first_layer) * p.layers[1].across.value;
    uint32_t tiles = second_layer_ + first_layer * p.layers[0].across.value;
    SENNIT_NO_UNROLL
    for (uint32_t wave = 1; !kWide && wave <= p.waves_of_rest && tiles > wave * gridDim.x; ++wave)
      tiles += resting();
    const uint32_t last_wave = !kWide && p.split_rows > 0 ? tiles - p.blocks.into(tiles) * gridDim.x : 0;
    parts_ = last_wave > 0 ? min(divide_small(min(gridDim.x, kMostParts), last_wave), kMostPartsOfTile) : 1;
    whole_ = parts_ > 1 ? tiles - last_wave : tiles;
    count_ = whole_ + (tiles - whole_) * parts_;
  }

  static constexpr uint32_t kMostPartsOfTile = 8;

  SENNIT_DEVICE uint32_t count() const { return count_; }

  SENNIT_DEVICE Job at(uint32_t index) const {
    const uint32_t own = index < whole_ ? 0 : divide_small(index - whole_, parts_);
    const uint32_t place = min(index, whole_) + own;
    const uint32_t wave = kWide ? 0 : p_.blocks.into(place);
    if (wave > 0 && wave <= p_.waves_of_rest && place - wave * gridDim.x < resting()) return {};
    Job job = whole(place - min(wave, p_.waves_of_rest) * resting());
    if (index < whole_) return job;
    job.first_part = own * parts_;
    job.part = index - whole_ - job.first_part;
    split(job);
    return job;
  }

 private:
  // The blocks that start with a tile of the second layer.
  SENNIT_DEVICE uint32_t resting() const { return min(second_layer_, gridDim.x); }

  SENNIT_DEVICE int stage_steps(const Job& job) const { return is_mxfp4(p_.layers[job.layer]) ? 2 : 1; }

  SENNIT_DEVICE Job whole(uint32_t index) const {
    Job job{};
    job.parts = 1;
    job.layer = index < second_layer_ ? 1 : 0;
    const Layer& layer = p_.layers[job.layer];
    if (job.layer == 0) index -= second_layer_;
    const uint32_t down = layer.across.into(index);
    job.across = index - down * layer.across.value;
    if (job.layer == 0) job.group = group_of(down);
    const int group = job.layer == 0 ? job.group : p_.groups;
    share_rows(job, group, job.layer == 0 ? down - shared_.first_tiles[group] : down);
    job.steps = ceil_div<uint32_t>(layer.k, kDepth);
    job.stages = max(stage_steps(job) == 2 ? (job.steps + 1) / 2 : job.steps, 1);
    return job;
  }

  // The lanes look at every 32nd group, and then between two of those.
  SENNIT_DEVICE int group_of(int down) const {
    static_assert(kMostGroups <= kLanes * kLanes);
    const auto passed = [&](int group) {
      return __popc(__ballot_sync(gpu::kAllLanes, shared_.first_tiles[min(group + 1, p_.groups)] <= down));
    };
    const int first = passed(gpu::lane() * kLanes + kLanes - 1) * kLanes;
    return first + passed(first + gpu::lane());
  }

  // A group's tiles differ by one unit at most. So they keep pace, and find each other's weights in L2.
  SENNIT_DEVICE void share_rows(Job& job, int group, uint32_t down) const {
    job.first_row = shared_.first_rows[group];
    job.rows = shared_.first_rows[group + 1] - job.first_row;
    const uint32_t tiles = shared_.first_tiles[group + 1] - shared_.first_tiles[group];
    job.is_alone = tiles == 1;
    if (job.is_alone) return;
    const uint32_t units = ceil_div<uint32_t>(job.rows, kUnit);
    const uint32_t each = units / tiles;
    const uint32_t larger = units - each * tiles;
    const int before = (down * each + min(down, larger)) * kUnit;
    job.first_row += before;
    job.rows = min(job.rows - before, static_cast<int>(each + (down < larger ? 1 : 0)) * kUnit);
  }

  SENNIT_DEVICE void split(Job& job) const {
    constexpr uint32_t kCostInStages = 4;  // of the parts' meeting
    const uint32_t stages = job.stages;
    const uint32_t parts = min(parts_, stages);
    // A group's rows come in any order, so all must be summed alike.
    if (job.is_alone && job.rows <= p_.split_rows && stages * parts >= stages + kCostInStages * parts) {
      const int first = divide_small(stages * job.part, parts);
      job.parts = parts;
      job.stages = divide_small(stages * (job.part + 1), parts) - first;
      job.first_step = first * stage_steps(job);
      job.steps = min(job.stages * stage_steps(job), job.steps - job.first_step);
    }
    if (job.part >= job.parts) job.stages = 0;
  }

  const Product& p_;
  const Shared& shared_;
  uint32_t second_layer_;  // tiles
  uint32_t whole_;         // the tiles before the first split one
  uint32_t parts_;
  uint32_t count_;
};

}  // namespace sennit::grouped::sm90
