// Kernels are written in CUDA's words. For AMD this supplies those that portable kernels may use, from
// Clang's builtins alone: a pack is built with no ROCm header and no C++ library.
#pragma once

#include "core/host_device.h"

#define SENNIT_DEVICE __device__ __forceinline__
#define SENNIT_PRAGMA(text) _Pragma(#text)
#define SENNIT_UNROLL_BY(count) SENNIT_PRAGMA(unroll count)

#ifdef __AMDGCN__
#define SENNIT_AMD

#ifdef __HIP__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ __attribute__((always_inline)) inline
#define __grid_constant__
// AMD counts the waves on each of a compute unit's four SIMDs, where CUDA counts blocks.
#define SENNIT_BOUNDS(threads, blocks, ...)               \
  __attribute__((amdgpu_flat_work_group_size(1, threads), \
                 amdgpu_waves_per_eu(((threads) * (blocks) - 1) / (4 * ::sennit::gpu::kLanes) + 1)))
#define __launch_bounds__(...) SENNIT_BOUNDS(__VA_ARGS__, 1, )
#endif
#endif

namespace sennit::gpu {

#ifdef __GFX9__
inline constexpr int kLanes = 64;
#else
inline constexpr int kLanes = 32;
#endif

}  // namespace sennit::gpu

#ifdef SENNIT_AMD
namespace sennit {

// Grids and blocks have one dimension.
struct Index {
  uint32_t x;
};

#define threadIdx (::sennit::Index{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (::sennit::Index{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (::sennit::Index{__builtin_amdgcn_workgroup_size_x()})
#define gridDim (::sennit::Index{__builtin_amdgcn_grid_size_x() / blockDim.x})

// clang-format off
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
// clang-format on

SENNIT_DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
#if defined(__HIP__) && defined(__GFX12__)
  // Registers past the 256th are reached by switching banks. Clang 22 moves a switch that follows a barrier
  // ahead of the instruction before the barrier, which then takes the wrong register. So that is a no-op.
  __builtin_amdgcn_sched_barrier(0);
  asm volatile("s_nop 0");
  __builtin_amdgcn_s_barrier_signal(-1);
  __builtin_amdgcn_s_barrier_wait(-1);
  __builtin_amdgcn_sched_barrier(0);
#else
  __builtin_amdgcn_s_barrier();
#endif
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A bit for each active lane.
SENNIT_DEVICE uint64_t ballot(bool vote) {
#ifdef __GFX9__
  return __builtin_amdgcn_ballot_w64(vote);
#else
  return __builtin_amdgcn_ballot_w32(vote);
#endif
}

// The barrier carries no vote, so waves leave theirs in shared memory.
SENNIT_DEVICE int __syncthreads_or(bool vote) {
  constexpr int kMostThreads = 1024;
  __shared__ bool votes[kMostThreads / gpu::kLanes];
  votes[threadIdx.x / gpu::kLanes] = ballot(vote) != 0;
  __syncthreads();
  const uint32_t wave = threadIdx.x % gpu::kLanes;
  const bool any = ballot(wave * gpu::kLanes < blockDim.x && votes[wave]) != 0;
  __syncthreads();
  return any;
}

SENNIT_DEVICE int __syncthreads_and(bool vote) { return !__syncthreads_or(!vote); }

template <class T>
SENNIT_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SENNIT_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

SENNIT_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
SENNIT_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
SENNIT_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
SENNIT_DEVICE float fabsf(float value) { return __builtin_fabsf(value); }
SENNIT_DEVICE uint32_t __float_as_uint(float value) { return bits_as<uint32_t>(value); }
SENNIT_DEVICE float __uint_as_float(uint32_t bits) { return bits_as<float>(bits); }

// The instruction takes a subnormal for zero.
SENNIT_DEVICE float rsqrtf(float value) {
  const bool tiny = value < 0x1p-126F;
  return __builtin_amdgcn_rsqf(tiny ? value * 0x1p24F : value) * (tiny ? 0x1p12F : 1);
}

// A product that is never fused into a sum.
SENNIT_DEVICE float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

}  // namespace sennit
#endif
