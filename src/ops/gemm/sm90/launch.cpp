#include "ops/gemm/sm90/launch.h"

#include "ops/gemm/sm90/plan.h"

namespace sennit::gemm::sm90 {

void launch(const Tiling& tiling, const pack::LoadedKernel& kernel, const GpuCall<GeneralParams>& call) {
  const ProductParams& p = call.params;
  // A partition may be made of lone pairs of SMs, where a larger cluster would fail to launch.
  const int largest_cluster = call.sm_count < call.gpu.properties().sm_count ? 2 : kMaxSplits;
  const Problem problem{p.m, p.n, p.k, p.batch_invariant != 0};
  const Grid grid = lay_out(tiling, problem, call.sm_count, largest_cluster);
  const Arguments made = arguments(call.gpu, tiling, grid, p);
  // Only a kernel can be the other end of PDL, and the clearing of amax is none.
  const bool pdl = p.amax == nullptr && !wants_idle_card(tiling, grid, problem);
  device::Launch clustered = launch_of(kernel, call.stream, &made, grid.clusters * grid.cluster, pdl);
  clustered.cluster = grid.cluster;
  call.gpu.launch(clustered);
}

}  // namespace sennit::gemm::sm90
