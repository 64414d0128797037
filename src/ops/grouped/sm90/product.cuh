// The Hopper grouped product: persistent and warp-specialised. It is built with narrow tiles or wide ones.
//
//   consumers          multiply a tile's rows by two boxes of 128 weights, then write it.
//   4 producer warps   find the tiles, load the weights by TMA, gather the rows, and add the scales.
//
// No block waits for another. A kernel supplies what is its own:
//
//   count_rows(shared)                     by the whole block. After it the weights may be read.
//   rows_of(shared, group)
//   line_of(row)                           where a row lies in its operand
//   copy_tags(tile, tags)                  by a warp, with cp.async
//   before_tile(rows)                      by the consumers, and with 0 after the last
//   write(tile, tags, epilogue)            by the consumers
#pragma once

#include "ops/grouped/sm90/producer.cuh"

#if SENNIT_MOST_ROWS == 128  // kWide
#include "ops/grouped/sm90/wide/consumer.cuh"
#else
#include "ops/grouped/sm90/narrow/consumer.cuh"
#endif

namespace sennit::grouped::sm90 {

template <class Kernel>
SENNIT_DEVICE void consume(const Product& p, Kernel& kernel, Shared& shared, int warp) {
  gpu::pdl_sync();
  gpu::RingCursor<kStages> ring;
  const Steps steps{shared, ring};
  const Consumer consumer(steps, warp);
  for (pipeline(shared).wait(ring);; steps.go_on()) {
    const Tile& first = shared.tiles[ring.index];
    const int rows = gpu::uniform(first.rows);
    const int count = gpu::uniform(first.steps);
    const int layer = gpu::uniform(first.layer);
    kernel.before_tile(rows);
    if (rows == 0) return;
    consumer.run(p, p.layers[layer], rows, count, [&](Epilogue& epilogue) {
      kernel.write(shared.tiles[ring.index], shared.tags[ring.index], epilogue);
    });
  }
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
