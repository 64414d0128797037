// How the parts of a tile that is split along K become one sum.
#pragma once

#include "ops/grouped/sm90/schedule.cuh"
#include "ops/grouped/sm90/steps.cuh"

namespace sennit::grouped::sm90 {

// Each part leaves its sums in the workspace, and the last to come adds them all in order. Returns whether
// that is this one. A block has one split tile at most.
SENNIT_DEVICE bool add_parts(const Product& p, const Tile& tile, Shared& shared, Sums& sums) {
  using Quad = gpu::Vector<float, 4>;
  const int quads = p.split_rows / 8 * kWaves * kConsumers;  // of a part
  Quad* first = reinterpret_cast<Quad*>(p.partials) + tile.first_part * quads +
                gpu::afresh(static_cast<int>(threadIdx.x));
  const auto for_each_quad = [&](auto use) {
    SENNIT_UNROLL
    for (int eight = 0; eight < kMostSplitRows / 8; ++eight) {
      if (eight * 8 >= tile.rows) break;
      use(first + eight * kWaves * kConsumers, eight * 4);
    }
  };
  for_each_quad([&](Quad* quad, int value) {
    SENNIT_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      const float* v = sums[wave] + value;
      gpu::store(quad + tile.part * quads + wave * kConsumers, Quad{v[0], v[1], v[2], v[3]});
    }
  });
  sync_consumers();
  if (gpu::afresh(static_cast<int>(threadIdx.x)) == 0) {
    gpu::release_fence();
    shared.is_last_part = gpu::draw_ticket(p.tickets[tile.first_part]) + 1 == tile.parts ? 1 : 0;
    gpu::acquire_fence();
  }
  sync_consumers();
  if (shared.is_last_part == 0) return false;
  for_each_quad([&](const Quad* quad, int value) {
    Quad terms[Schedule::kMostPartsOfTile][kWaves] = {};
    SENNIT_UNROLL
    for (int i = 0; i < Schedule::kMostPartsOfTile * kWaves; ++i) {
      if (i / kWaves < tile.parts)
        terms[i / kWaves][i % kWaves] = gpu::load_vector(quad + i / kWaves * quads + i % kWaves * kConsumers);
    }
    SENNIT_UNROLL
    for (int i = 0; i < kWaves * 4; ++i) {
      float sum = 0;
      SENNIT_UNROLL
      for (const auto& term : terms) sum += term[i / 4][i % 4];
      sums[i / 4][value + i % 4] = sum;
    }
  });
  return true;
}

}  // namespace sennit::grouped::sm90
