// The cast of a stage's tokens, inside the swapped GEMM. It gives the bytes and the scales that quantize
// does.
#pragma once

#include "gpu/fp8.cuh"
#include "ops/gemm/sm90/swapped/shared.cuh"

namespace sennit::gemm::sm90::swapped {

// A warp casts eight tokens in place, into wgmma's swizzle. Lane 4t + g takes token t's 32 values from 32 g
// on, and returns their scale. Tokens from `live` on hold anything.
template <class T>
SENNIT_DEVICE float cast_octet(uint8_t* bytes, int live, bool power_of_two) {
  const int token = gpu::lane() / 4;
  // Each lane starts at another of its four runs of 8 values, so that no two meet in a bank.
  const auto run = [](int i) { return gpu::lane() % 4 * 4 + (i ^ gpu::lane() / 2 % 4); };
  gpu::Words values[4];
  float amax = 0;
  SENNIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    values[i] = gpu::load(bytes + token * kDepth * 2 + run(i) * 16);
    amax = fmaxf(amax, gpu::largest_magnitude<T>(values[i]));
  }
  amax = gpu::lanes_max<4 / kGroups>(amax);
  // An extreme number would send the whole warp down a division's slow path.
  float scale = fp8_scale(token < live ? amax : 1, Type::kE4m3);
  if (power_of_two) scale = ue8m0_value(ue8m0_ceil(scale));
  const float factor = 1.0F / scale;
  __syncwarp();
  SENNIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int offset = token * kDepth + (run(i) * 8 ^ token * 16);
    *reinterpret_cast<uint2*>(bytes + offset) = gpu::scale_to_e4m3<T>(values[i], factor);
  }
  return scale;
}

}  // namespace sennit::gemm::sm90::swapped
