// Words that other GPUs, or the host, read and write while a kernel runs.
#pragma once

#include "gpu/memory.cuh"
#include "gpu/sync.cuh"

namespace sennit::gpu {

#ifdef SENNIT_AMD

template <class T>
SENNIT_DEVICE T load_system(T& word) {
  return __scoped_atomic_load_n(SENNIT_GLOBAL(T, &word), __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

template <class T>
SENNIT_DEVICE void store_system(T& word, T value) {
  __scoped_atomic_store_n(SENNIT_GLOBAL(T, &word), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

// No atomic access is wider than a word.
SENNIT_DEVICE void load_system(const uint64_t* pair, uint64_t& first, uint64_t& second) {
  first = load_system(pair[0]);
  second = load_system(pair[1]);
}

SENNIT_DEVICE void store_system(uint64_t* pair, uint64_t first, uint64_t second) {
  store_system(pair[0], first);
  store_system(pair[1], second);
}

template <class T>
SENNIT_DEVICE bool swap_if(T& word, T expected, T value) {
  return __scoped_atomic_compare_exchange_n(&word, &expected, value, false, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

SENNIT_DEVICE bool set_if_zero(uint32_t& word, uint32_t value) { return swap_if(word, 0U, value); }

SENNIT_DEVICE uint64_t fetch_add(uint64_t& word, uint64_t value) {
  return __scoped_atomic_fetch_add(SENNIT_GLOBAL(uint64_t, &word), value, __ATOMIC_RELAXED,
                                   __MEMORY_SCOPE_DEVICE);
}

SENNIT_DEVICE void add(uint64_t& word, uint64_t value) { fetch_add(word, value); }

// The scope with no name is the system.
SENNIT_DEVICE void system_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }
SENNIT_DEVICE void system_acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

#else

template <class T>
SENNIT_DEVICE T load_system(T& word) {
  return __nv_atomic_load_n(&word, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_SYSTEM);
}

template <class T>
SENNIT_DEVICE void store_system(T& word, T value) {
  __nv_atomic_store_n(&word, value, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_SYSTEM);
}

// Two words in one access. Each is atomic, and the pair is not.
SENNIT_DEVICE void load_system(const uint64_t* pair, uint64_t& first, uint64_t& second) {
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(pair)
               : "memory");
}

SENNIT_DEVICE void store_system(uint64_t* pair, uint64_t first, uint64_t second) {
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(pair), "l"(first), "l"(second)
               : "memory");
}

// These change only this GPU's own memory: not every link carries atomics.
SENNIT_DEVICE bool set_if_zero(uint32_t& word, uint32_t value) {
  return atomicCAS_system(&word, 0, value) == 0;
}

SENNIT_DEVICE void swap_if(uint64_t& word, uint64_t expected, uint64_t value) {
  __nv_atomic_compare_exchange_n(&word, &expected, value, false, __NV_ATOMIC_RELAXED, __NV_ATOMIC_RELAXED,
                                 __NV_THREAD_SCOPE_SYSTEM);
}

SENNIT_DEVICE uint64_t fetch_add(uint64_t& word, uint64_t value) {
  uint64_t before;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(before)
               : "l"(&word), "l"(value)
               : "memory");
  return before;
}

// Does not wait for the answer.
SENNIT_DEVICE void add(uint64_t& word, uint64_t value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

SENNIT_DEVICE void system_fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

SENNIT_DEVICE void system_acquire_fence() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  system_fence();
#endif
}

#endif

}  // namespace sennit::gpu
