// The Hopper grouped product: persistent and warp-specialised, with the weights on wgmma's wide side.
//
//   consumers (2 or 4 warpgroups)  multiply two boxes of 128 weights by a tile's rows, then write it.
//   producers (4 warps)            find the tiles, load the weights by TMA, gather the rows, and add the
//   scales.
//
// The host does not know whether a group has one row or thousands. So each tile takes the narrowest wgmma
// that covers its rows: a few stream the weights at the memory's pace, and many fill the tensor cores.
//
// No block waits for another. A kernel supplies what is its own:
//
//   count_rows(shared)                     by the whole block. After it the weights may be read.
//   rows_of(shared, group)
//   line_of(row)                           where a row lies in its operand
//   copy_tags(tile, tags)                  by a warp, with cp.async
//   write(tile, tags, epilogue), finish()  by the consumers
#pragma once

#include "ops/grouped/sm90/epilogue.cuh"
#include "ops/grouped/sm90/mainloop.cuh"
#include "ops/grouped/sm90/parts.cuh"
#include "ops/grouped/sm90/producer.cuh"

namespace sennit::grouped::sm90 {

constexpr int kConsumerRegisters = kWaves == 1 ? 104 : 224;
constexpr int kProducerRegisters = kWaves == 1 ? 64 : 56;

template <class Kernel>
SENNIT_DEVICE void consume(const Product& p, Kernel& kernel, Shared& shared, int warp) {
  gpu::pdl_sync();
  const Seat seat(warp);
  for (gpu::RingCursor<kStages> ring;; ring.advance()) {
    pipeline(shared).wait(ring);
    const Tile& first = shared.tiles[ring.index];
    const int rows = gpu::uniform(first.rows);
    const int steps = gpu::uniform(first.steps);
    const int layer = gpu::uniform(first.layer);
    if (rows == 0) break;
    Sums sums;
    multiply(p.layers[layer], rows, steps, {shared, seat, ring, sums});
    const Tile& tile = shared.tiles[ring.index];
    if (p.split_rows == 0 || tile.parts == 1 || add_parts(p, tile, shared, sums)) {
      Epilogue epilogue(shared.stages[ring.index], seat, gpu::uniform(tile.rows), sums);
      kernel.write(tile, shared.tags[ring.index], epilogue);
      epilogue.finish();
    }
    if (gpu::elect_one()) pipeline(shared).release(ring.index);
  }
  kernel.finish();
}

SENNIT_DEVICE Shared& own_shared() {
  extern __shared__ Shared shared[];
  return *shared;
}

template <class Kernel>
SENNIT_DEVICE void run_product(const Product& p, Kernel kernel) {
  constexpr int kConsumerWarps = kConsumers / kLanes;
  Shared& shared = own_shared();
  const int warp = gpu::warp();
  if (warp == kConsumerWarps && gpu::elect_one()) {
    pipeline(shared).init(2, kConsumerWarps);
    gpu::publish_barriers();
    for (const Layer& layer : p.layers) {
      if (layer.k > 0) gpu::prefetch_map(layer.map);
    }
  }
  if (threadIdx.x < kConsumerWarps) shared.note_counts[threadIdx.x] = 0;
  kernel.count_rows(shared);
  index_groups(p, shared, [&](int group) { return kernel.rows_of(shared, group); });
  if (warp < kConsumerWarps) {
    gpu::grow_registers<kConsumerRegisters>();
    consume(p, kernel, shared, warp);
  } else {
    gpu::shrink_registers<kProducerRegisters>();
    Producer(p, kernel, shared, warp - kConsumerWarps).run();
  }
}

}  // namespace sennit::grouped::sm90
