// Small kernels that are right, or wrong in one way that the emulator must show.
#include "gpu/peer.cuh"

namespace sennit {

struct Params {
  uint32_t* words;
  uint64_t state;  // the address of a zeroed word
  bool wrong;
};

#define KERNEL(name) extern "C" __global__ void name(const Params p)

// Each thread gives the index of the thread at the block's other end.
KERNEL(reverse) {
  __shared__ uint32_t indices[256];
  indices[threadIdx.x] = blockIdx.x * blockDim.x + threadIdx.x;
  if (!p.wrong) __syncthreads();
  p.words[blockIdx.x * blockDim.x + threadIdx.x] = indices[blockDim.x - 1 - threadIdx.x];
}

// Each block waits for the one before it. By index, that one may not be resident. By ticket, it has run.
KERNEL(chain) {
  if (threadIdx.x != 0) return;
  const uint32_t link = p.wrong ? blockIdx.x : gpu::draw_ticket(*reinterpret_cast<uint32_t*>(p.state));
  while (link > 0 && gpu::poll(p.words[link - 1]) == 0) {
  }
  gpu::store_system(p.words[link], link + 1);
}

KERNEL(order) {
  if (threadIdx.x == 0) p.words[gpu::draw_ticket(*reinterpret_cast<uint32_t*>(p.state))] = blockIdx.x;
}

KERNEL(diverge) {
  if (!p.wrong || gpu::lane() < 16) p.words[threadIdx.x] = gpu::lanes_sum(1);
  __syncthreads();
}

KERNEL(overrun) { gpu::dynamic_shared<uint32_t[512]>()[threadIdx.x + (p.wrong ? 1 : 0)] = 0; }

// These two hold at 32 lanes only.
KERNEL(mask) { p.words[threadIdx.x] = 1U << gpu::lane(); }

KERNEL(index) {
  __shared__ uint32_t of_lane[32];
  if (gpu::warp() == 0) of_lane[gpu::lane()] = 0;
}

KERNEL(misalign) { gpu::store(p.words + (p.wrong ? 1 : 0), gpu::Words{}); }

}  // namespace sennit
