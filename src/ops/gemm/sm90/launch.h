// What the launches of the Hopper GEMM's two kernels have in common.
#pragma once

#include "ops/gemm/call.h"
#include "ops/gemm/sm90/plan.h"

namespace sennit::gemm::sm90 {

Grid grid_for(const Cover& cover, const Rating& rating, const Call& call);

TiledProduct tiled(const ProductParams& p, const Grid& grid);

// These two are for tiles of one step and so many lines.
device::TiledMatrix tokens_of(const ProductParams& p, int lines);
device::TiledMatrix weights_of(const ProductParams& p, int lines);

TokenMaps map_tokens(device::Device& gpu, device::TiledMatrix tokens);

void launch_clusters(const pack::LoadedKernel& kernel, const Call& call, device::Argument arguments,
                     const Grid& grid);

}  // namespace sennit::gemm::sm90
