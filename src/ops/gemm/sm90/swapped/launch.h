// The swapped GEMM's tilings, and its launch.
#pragma once

#include <array>

#include "ops/gemm/sm90/launch.h"
#include "ops/gemm/sm90/swapped/params.h"

namespace sennit::gemm::sm90::swapped {

struct RatedTiling {
  Tiling tiling;
  Rating rating;

  [[nodiscard]] constexpr Cover cover() const {
    return {tiling.tokens, kWeights, false, tiling.blocks_per_sm()};
  }
};

// clang-format off
inline constexpr std::array kTilings{
    // tokens, groups, stages, scale warps, column scales
    RatedTiling{{16, 1,  8,  8}, {1440, 105, 105,  570,  230}},
    RatedTiling{{32, 1, 12, 16}, {1600, 104, 158,  600,  790}},
    RatedTiling{{64, 1, 11,  6}, {1820, 121, 208,  790, 1420}},
    RatedTiling{{16, 4,  7,  8}, {1890, 143, 143,  370,  430}},
    RatedTiling{{32, 4, 11, 12}, {1930, 184, 230,  680,  730}},
    RatedTiling{{64, 4, 10,  6}, {2300, 283, 365,  710, 1080}},
    RatedTiling{{16, 4,  7,  8, true}, {1890, 143, 143,  370,  430}},
    RatedTiling{{32, 4, 11, 12, true}, {1930, 184, 230,  680,  730}},
    RatedTiling{{64, 4, 10,  6, true}, {2300, 283, 365,  710, 1080}},
};
// clang-format on

void launch(const RatedTiling& rated, const pack::LoadedKernel& kernel, const Call& call);

}  // namespace sennit::gemm::sm90::swapped
