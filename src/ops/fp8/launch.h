// The FP8 ops on a GPU. Preparing a call chooses and loads its kernels and writes nothing, so a caller
// with several calls can refuse them all before it runs one.
#pragma once

#include "ops/fp8/params.h"
#include "pack/runtime/dispatch.h"

namespace sennit::fp8 {

// On a GPU x, q and out are aligned to this. So are a, b and their strides where k is a multiple of it.
inline constexpr int kGpuAlignment = 16;

// What QuantizeParams::partial_amax needs for Block::kTensor. Other blocks need none.
inline constexpr size_t kQuantizeWorkspaceBytes = 4096;

// An empty x launches nothing, unless there is a scale to write.
void quantize_on_gpu(device::Device& gpu, void* stream, const QuantizeParams& params);

class GpuProduct {
 public:
  GpuProduct(device::Device& gpu, void* stream, const ProductParams& params);

  // With m or n zero it only clears amax.
  void run() const;

 private:
  device::Device* gpu_;
  void* stream_;
  ProductParams params_;
  int sm_count_ = 0;
  pack::LoadedKernel kernel_{};
};

}  // namespace sennit::fp8
