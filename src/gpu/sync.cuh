// Ordering within a block and between blocks.
#pragma once

#include "gpu/lanes.cuh"

namespace sennit::gpu {

#ifdef SENNIT_AMD

// The device's scope spans its chiplets, each of which has an L2 of its own.
template <class T>
SENNIT_DEVICE T peek(T& word) {
  return __scoped_atomic_load_n(&word, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

template <class T>
SENNIT_DEVICE T poll(T& word) {
  return peek(word);
}

template <class T>
SENNIT_DEVICE T draw_ticket(T& counter) {
  return __scoped_atomic_fetch_add(&counter, T{1}, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

SENNIT_DEVICE uint32_t count_in_block(uint32_t& counter) {
  return __scoped_atomic_fetch_add(&counter, 1U, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

SENNIT_DEVICE void raise_to(uint32_t& word, uint32_t value) {
  __scoped_atomic_fetch_max(&word, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

SENNIT_DEVICE void count_and_release(uint32_t& counter) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  draw_ticket(counter);
}

SENNIT_DEVICE void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }
SENNIT_DEVICE void release_fence() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }

// At the usual 100 MHz. The host scales a timeout for a card whose clock differs.
SENNIT_DEVICE uint64_t nanoseconds() { return __builtin_readsteadycounter() * 10; }

SENNIT_DEVICE void report_timeout(uint32_t* flag) {
  __scoped_atomic_store_n(flag, 1U, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

#else

// A hardware barrier for kThreads of the block's threads, in whole warps. Id 0 is __syncthreads'.
template <int kThreads>
struct NamedBarrier {
  int id;
  SENNIT_DEVICE void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }
  // `sync`, which also tells whether every thread voted for it.
  SENNIT_DEVICE bool all(bool vote) const {
    uint32_t result;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(result)
        : "r"(id), "n"(kThreads), "r"(uint32_t{vote})
        : "memory");
    return result != 0;
  }
  SENNIT_DEVICE void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
  }
};

// These are nvcc's own atomics, since <cuda/atomic> would take a third of each kernel's time to compile.
template <class T>
SENNIT_DEVICE T peek(T& word) {
  return __nv_atomic_load_n(&word, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
}

// Reads a word that other blocks are writing. A load would leave a copy in this half of the H100's L2,
// and invalidating such copies stalls all traffic: a boundary took 10% to 30% longer. An atomic leaves none.
SENNIT_DEVICE uint32_t poll(uint32_t& word) { return atomicCAS(&word, UINT32_MAX, UINT32_MAX); }
SENNIT_DEVICE uint64_t poll(uint64_t& word) {
  return atomicMax(reinterpret_cast<unsigned long long*>(&word), 0ULL);
}

// An increment, because the compiler would pool an add across the warp and stall on it at once.
SENNIT_DEVICE uint32_t draw_ticket(uint32_t& counter) { return atomicInc(&counter, INT32_MAX); }
SENNIT_DEVICE uint64_t draw_ticket(uint64_t& counter) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&counter), 1ULL);
}

// The same for a counter in shared memory.
SENNIT_DEVICE uint32_t count_in_block(uint32_t& counter) { return atomicAdd(&counter, 1U); }

SENNIT_DEVICE void raise_to(uint32_t& word, uint32_t value) { atomicMax(&word, value); }

// Adds one, and releases what this thread has written or, through a barrier, seen written.
SENNIT_DEVICE void count_and_release(uint32_t& counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&counter) : "memory");
}

// Makes the atomics that follow release what count_and_release would.
SENNIT_DEVICE void release_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Makes the reads that `poll` has done acquire, with no second trip to L2.
SENNIT_DEVICE void acquire_fence() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

SENNIT_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Tells the host, which reads `flag` before each call, that a wait ran out.
SENNIT_DEVICE void report_timeout(uint32_t* flag) {
  __nv_atomic_store_n(flag, 1U, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_SYSTEM);
}

// 16 bytes that blocks share, moved as one. For sm_90 and later.
template <class T>
SENNIT_DEVICE T load_whole(const T& shared) {
  ulonglong2 halves;
  asm volatile("{ .reg .b128 v; ld.relaxed.gpu.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(halves.x), "=l"(halves.y)
               : "l"(&shared)
               : "memory");
  return bits_as<T>(halves);
}

template <class T>
SENNIT_DEVICE void store_whole(T& shared, const T& value) {
  const auto halves = bits_as<ulonglong2>(value);
  asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.gpu.global.b128 [%0], v; }" ::"l"(&shared),
               "l"(halves.x), "l"(halves.y)
               : "memory");
}

// Moves registers between the warpgroups of a block. All four warps of a warpgroup call it alike.
template <int kRegisters>
SENNIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SENNIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#endif

}  // namespace sennit::gpu
