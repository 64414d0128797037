// How the parts of a tile that is split along K become one sum.
#pragma once

#include "ops/grouped/sm90/narrow/seat.cuh"
#include "ops/grouped/sm90/schedule.cuh"

namespace sennit::grouped::sm90 {

// Each part leaves its sums in the workspace, and the last to come adds them all in order. Returns whether
// that is this one. A block has one split tile at most.
SENNIT_DEVICE bool add_parts(const Product& p, const Tile& tile, Shared& shared, Sums& sums) {
  using Quad = gpu::Vector<float, 4>;
  const int quads = p.split_rows / 8 * kConsumers;  // of a part
  Quad* first = reinterpret_cast<Quad*>(p.partials) + tile.first_part * quads + thread();
  const auto for_each_quad = [&](auto use) {
    SENNIT_UNROLL
    for (int eight = 0; eight < min(kMostSplitRows, kMostRows) / 8; ++eight) {
      if (eight * 8 >= tile.rows) break;
      use(first + eight * kConsumers, sums + eight * 4);
    }
  };
  for_each_quad([&](Quad* quad, const float* v) {
    gpu::store(quad + tile.part * quads, Quad{v[0], v[1], v[2], v[3]});
  });
  sync_consumers();
  if (thread() == 0) {
    gpu::release_fence();
    shared.is_last_part = gpu::draw_ticket(p.tickets[tile.first_part]) + 1 == tile.parts ? 1 : 0;
    gpu::acquire_fence();
  }
  sync_consumers();
  if (shared.is_last_part == 0) return false;
  for_each_quad([&](const Quad* quad, float* values) {
    Quad terms[Schedule::kMostPartsOfTile] = {};
    SENNIT_UNROLL
    for (int part = 0; part < Schedule::kMostPartsOfTile; ++part) {
      if (part < tile.parts) terms[part] = gpu::load_vector(quad + part * quads);
    }
    SENNIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      values[i] = 0;
      SENNIT_UNROLL
      for (const Quad& term : terms) values[i] += term[i];
    }
  });
  return true;
}

}  // namespace sennit::grouped::sm90
