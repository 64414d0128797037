// How the Hopper GEMM is laid over the card: its tilings, the choice among them, and a launch's arguments.
#pragma once

#include <array>

#include "device/device.h"
#include "ops/gemm/sm90/params.h"

namespace sennit::gemm::sm90 {

// With the time of one tile's 128 of K, as measured on an H100. A full card is slower: its blocks compete
// for L2, and for power.
struct RatedTiling {
  Tiling tiling;
  int lone_step_ns;
  int full_step_ns;
};

// clang-format off
inline constexpr std::array kTilings{
    RatedTiling{{ 16,  64, 10, 1, Share::kTile},    115, 135},
    RatedTiling{{ 32,  64,  8, 1, Share::kTile},    135, 155},
    RatedTiling{{ 64,  64, 12, 1, Share::kTile},    180, 250},
    RatedTiling{{128,  64,  8, 1, Share::kTile},    185, 275},
    RatedTiling{{128, 128,  6, 1, Share::kTile},    300, 415},
    RatedTiling{{128, 128,  5, 2, Share::kWeights}, 310, 400},
    RatedTiling{{128, 192,  5, 1, Share::kWeights}, 455, 540},
    RatedTiling{{256, 128,  4, 1, Share::kTokens},  615, 715},
};
// clang-format on

struct Problem {
  int64_t m;
  int64_t n;
  int64_t k;
  bool batch_invariant = false;  // then K is not split, and every tiling gives the same bits
};

struct Grid {
  int64_t token_tiles;  // a pair of blocks counts as one tile
  int64_t weight_tiles;
  int splits;
  int cluster;
  int64_t clusters;
};

Grid lay_out(const Tiling& tiling, const Problem& problem, int sm_count, int largest_cluster = kMaxSplits);

// Whether the launch should wait for an idle card. Blocks that start as SMs come free land anywhere, so
// neighbours share no loads, and that costs narrow tiles more over a long K than the early start gains.
bool wants_idle_card(const Tiling& tiling, const Grid& grid, const Problem& problem);

// An index into kTilings.
size_t cheapest_tiling(const Problem& problem, int sm_count);

Arguments arguments(device::Device& gpu, const Tiling& tiling, const Grid& grid, const ProductParams& p);

}  // namespace sennit::gemm::sm90
