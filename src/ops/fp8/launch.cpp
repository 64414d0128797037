#include "ops/fp8/launch.h"

#include <algorithm>

#include "ops/fp8/kernels.h"
#include "ops/gemm/portable/params.h"
#include "ops/gemm/sm90/plan.h"
#include "ops/quantize/portable/params.h"

namespace sennit::fp8 {
namespace {

device::Launch launch_of(const pack::LoadedKernel& kernel, void* stream, device::Argument arguments,
                         int64_t blocks, bool programmatic) {
  return {.kernel = kernel.handle,
          .stream = stream,
          .params = arguments,
          .blocks = static_cast<unsigned>(blocks),
          .threads = kernel.spec->threads,
          .shared_bytes = kernel.spec->shared_bytes,
          .programmatic = programmatic};
}

int64_t cast_blocks(const QuantizeParams& p) {
  if (p.block == Block::kTensor)
    return std::max<int64_t>(ceil_div<int64_t>(p.rows * p.columns, cast::kSpan), 1);
  if (p.block == Block::kRow) return p.rows;
  return ceil_div<int64_t>(p.rows, cast::tile_rows(p.block)) * ceil_div<int64_t>(p.columns, kScaleBlock);
}

}  // namespace

void quantize_on_gpu(device::Device& gpu, void* stream, const QuantizeParams& params) {
  const int64_t blocks = cast_blocks(params);
  if (blocks == 0) return;
  const int sm_count = gpu.sm_count(stream);
  const pack::LoadedKernel kernel =
      pack::dispatch(catalog(), static_cast<size_t>(Op::kFp8Quantize), shape_of(params), gpu, sm_count);
  const bool programmatic = kernel.spec->variant == kSm90Cast;
  cast::Arguments arguments{.call = params, .partials = 0, .finds_amax = 0};
  if (params.block == Block::kTensor && blocks > 1) {
    constexpr int kBlocksPerSm = 4;
    constexpr int kMostPartials = kQuantizeWorkspaceBytes / sizeof(float);
    arguments.partials =
        static_cast<int32_t>(std::min<int64_t>(blocks, std::min(kBlocksPerSm * sm_count, kMostPartials)));
    arguments.finds_amax = 1;
    gpu.launch(launch_of(kernel, stream, &arguments, arguments.partials, programmatic));
    arguments.finds_amax = 0;
  }
  gpu.launch(launch_of(kernel, stream, &arguments, blocks, programmatic));
}

GpuProduct::GpuProduct(device::Device& gpu, void* stream, const ProductParams& params)
    : gpu_(&gpu), stream_(stream), params_(params) {
  if (params.m == 0 || params.n == 0) return;
  sm_count_ = gpu.sm_count(stream);
  kernel_ =
      pack::dispatch(catalog(), static_cast<size_t>(Op::kFp8ScaledMm), shape_of(params), gpu, sm_count_);
}

void GpuProduct::run() const {
  const ProductParams& p = params_;
  if (p.amax != nullptr) gpu_->zero(stream_, p.amax, sizeof(float));
  if (kernel_.spec == nullptr) return;
  const int variant = kernel_.spec->variant;
  if (variant < 0) {
    const int side = variant == kPortableLarge ? portable::kLargeSide : portable::kSmallSide;
    const int64_t blocks = int64_t{ceil_div(p.m, side)} * ceil_div(p.n, side);
    return gpu_->launch(launch_of(kernel_, stream_, &p, blocks, false));
  }
  const sm90::Tiling& tiling = sm90::kTilings.at(variant).tiling;
  // A partition may be made of lone pairs of SMs, where a larger cluster would fail to launch.
  const int largest_cluster = sm_count_ < gpu_->properties().sm_count ? 2 : sm90::kMaxSplits;
  const sm90::Problem problem{p.m, p.n, p.k, p.batch_invariant != 0};
  const sm90::Grid grid = sm90::lay_out(tiling, problem, sm_count_, largest_cluster);
  const sm90::Arguments arguments = sm90::arguments(*gpu_, tiling, grid, p);
  // Only a kernel can be the other end of a programmatic launch, and the clearing of amax is none.
  const bool programmatic = p.amax == nullptr && !sm90::wants_idle_card(tiling, grid, problem);
  device::Launch launch = launch_of(kernel_, stream_, &arguments, grid.clusters * grid.cluster, programmatic);
  launch.cluster = grid.cluster;
  gpu_->launch(launch);
}

}  // namespace sennit::fp8
