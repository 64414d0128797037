// How a tiling of either Hopper kernel is laid over the card, and how long it will take.
#pragma once

#include "ops/gemm/sm90/params.h"

namespace sennit::gemm::sm90 {

struct Problem {
  int64_t m;  // of one batch
  int64_t n;
  int64_t k;
  bool batch_invariant = false;  // then K is not split, and every tiling gives the same bits
  int64_t batches = 1;
};

struct Grid {
  int64_t token_tiles;   // a pair of blocks counts as one tile
  int64_t weight_tiles;  // of one batch
  int splits;
  int cluster;
  int64_t clusters;
};

// What one cluster covers of the result.
struct Cover {
  int tokens;
  int weights;
  bool paired;  // then it is two tiles, and else one, whose K its blocks may split
  int blocks_per_sm;
};

// A tiling's times in nanoseconds, fitted so that they rank the tilings as an H100 does: over the shapes of
// tools/model_shapes.py, and random ones.
struct Rating {
  int start;
  int lone_step;
  int full_step;  // on a full card, whose blocks compete for L2 and for power
  int tile;       // beyond its steps
  int split;
};

struct Plan {
  Grid grid;
  double estimate_ns;
};

Plan plan(const Cover& cover, const Rating& rating, const Problem& problem, int sm_count,
          int largest_cluster = kMaxSplits);

}  // namespace sennit::gemm::sm90
