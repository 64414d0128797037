// Kernels that make life hard for the one under test. gpu.py compiles them with NVRTC.

__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Launched with all of an SM's shared memory. `flags`, in host memory: released, expired, then
// started for each block. One block polls the host, and tells the rest through `relay`. If all did, their
// reads would queue in L2, and could hold up another kernel's access to memory for seconds.
extern "C" __global__ void hold_sm(volatile int* flags, volatile int* relay) {
  if (threadIdx.x == 0) {
    flags[2 + blockIdx.x] = 1;
    __threadfence_system();
    const volatile int* released = blockIdx.x == 0 ? flags : relay;
    const unsigned long long deadline = now_ns() + 3000000000ULL;
    while (*released == 0 && now_ns() < deadline) __nanosleep(20000);
    if (*released == 0) flags[1] = 1;
    *relay = 1;
  }
  __syncthreads();
}

// A dependent kernel that reads `target` before its dependency wait sees the old values.
extern "C" __global__ void copy_late(unsigned* target, const unsigned* source, unsigned long long words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const unsigned long long start = now_ns();
  while (now_ns() - start < 1000000) __nanosleep(1000);
  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    target[i] = source[i];
  }
}

// Sets used[i] for each SM i that a block ran on. Blocks linger, so that they spread over all they may use.
extern "C" __global__ void mark_sms(int* used) {
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  used[sm] = 1;
  const unsigned long long start = now_ns();
  while (now_ns() - start < 20000) __nanosleep(1000);
}

// Follows a call whose inputs and then outputs lie in `live`. Each of the `rows` rows of `table` holds inputs
// and their right outputs. It checks the outputs, spoils them, and moves on to the next row's inputs.
// `counts`: wrong words, then the turns that each block has seen.
using Word = unsigned long long;
extern "C" __global__ void next_turn(Word* live, const Word* table, Word rows, Word inputs, Word words,
                                     Word* counts) {
  const Word turn = counts[1 + blockIdx.x];
  const Word *now = table + turn % rows * words, *next = table + (turn + 1) % rows * words;
  for (Word i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    if (i >= inputs && live[i] != now[i]) atomicAdd(counts, 1);
    live[i] = i < inputs ? next[i] : ~0ULL;
  }
  __syncthreads();
  if (threadIdx.x == 0) counts[1 + blockIdx.x] = turn + 1;
}
