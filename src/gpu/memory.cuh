// Loads, stores and copies that say how they use the caches. NVIDIA's need sm_80 or later.
#pragma once

#include "gpu/numbers.cuh"

namespace sennit::gpu {

// The most that a block may have, on every card that loads this target's code.
#if defined(__gfx1250__)
inline constexpr int kSharedBytes = 320 << 10;
#elif defined(__gfx950__)
inline constexpr int kSharedBytes = 160 << 10;
#elif defined(SENNIT_AMD)
inline constexpr int kSharedBytes = 64 << 10;
#elif __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
inline constexpr int kSharedBytes = 227 << 10;
#else
inline constexpr int kSharedBytes = 99 << 10;
#endif

// A kernel's one argument, where the launch left it. Clang would load all of its fields on entry, and run
// out of scalar registers, or copy it to scratch memory if it is indexed.
template <class Params>
SENNIT_DEVICE const Params& in_place([[maybe_unused]] const Params& argument) {
#ifdef SENNIT_AMD
  return *(const Params*)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return argument;
#endif
}

// The same argument, for one turn of a long loop. The compiler would work out whatever depends on it before
// the loop, for every branch at once, and run out of registers.
template <class Params>
SENNIT_DEVICE const Params& afresh(const Params& argument) {
  uint32_t zero = 0;
#if defined(__HIP__)
  asm volatile("" : "+s"(zero));
#elif defined(__CUDACC__)
  asm volatile("" : "+r"(zero));
#endif
  return (&argument)[zero];
}

// Likewise for a number. On AMD what is made from it also stays out of the scarce scalar registers.
SENNIT_DEVICE int afresh(int value) {
#if defined(__HIP__)
  asm volatile("" : "+v"(value));
#elif defined(__CUDACC__)
  asm volatile("" : "+r"(value));
#endif
  return value;
}

// The shared memory that the launch gave the block.
template <class T>
SENNIT_DEVICE T& dynamic_shared() {
  static_assert(sizeof(T) <= kSharedBytes && alignof(T) <= alignof(Words));
  extern __shared__ Words launch_shared[];
  return *reinterpret_cast<T*>(launch_shared);
}

#ifdef SENNIT_AMD

// As one value, which the compiler does not split, and as global memory, which spares it a flat access.
template <int kBytes>
using Raw = uint32_t __attribute__((ext_vector_type(kBytes / 4), may_alias));
#define SENNIT_GLOBAL(type, pointer) ((type __attribute__((address_space(1)))*)(pointer))

struct CachePolicy {
  bool streaming;
};

SENNIT_DEVICE CachePolicy evict_first() { return {true}; }
SENNIT_DEVICE CachePolicy evict_normal() { return {false}; }

SENNIT_DEVICE Words load(const void* global, CachePolicy policy = evict_normal()) {
  const auto* raw = SENNIT_GLOBAL(const Raw<16>, global);
  return bits_as<Words>(policy.streaming ? __builtin_nontemporal_load(raw) : Raw<16>(*raw));
}

template <class T, int kCount>
SENNIT_DEVICE void store(void* global, const Vector<T, kCount>& values) {
  if constexpr (sizeof values < 4)
    *static_cast<Vector<T, kCount>*>(global) = values;
  else
    *SENNIT_GLOBAL(Raw<sizeof values>, global) = bits_as<Raw<sizeof values>>(values);
}

SENNIT_DEVICE void store(void* global, const Words& words) { store<uint32_t, 4>(global, words); }

// A copy passes through registers, and is complete for this thread when it returns.
SENNIT_DEVICE void copy_async(void* shared, const void* global, CachePolicy policy = evict_normal()) {
  *static_cast<Raw<16>*>(shared) = bits_as<Raw<16>>(load(global, policy));
}

SENNIT_DEVICE void commit_copies() {}

template <int kPending>
SENNIT_DEVICE void wait_for_copies() {}

SENNIT_DEVICE void prefetch_line(const void* global) { __builtin_prefetch(global); }

#else

SENNIT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// How L2 ranks the lines that an access touches.
struct CachePolicy {
  uint64_t bits;
};

// For data that is not read again.
SENNIT_DEVICE CachePolicy evict_first() {
  CachePolicy policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
  return policy;
}

SENNIT_DEVICE CachePolicy evict_normal() {
  CachePolicy policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
  return policy;
}

// One 16-byte load. `bits_as` of the memory itself would read it byte by byte.
SENNIT_DEVICE Words load(const void* global) {
  const uint4 words = *static_cast<const uint4*>(global);
  return {words.x, words.y, words.z, words.w};
}

// These two take a pointer of which the compiler does not know that it is to global memory.
template <class T>
SENNIT_DEVICE T load_global(const T* global) {
  __builtin_assume(__isGlobal(global));
  return *global;
}

template <class T>
SENNIT_DEVICE void store_global(T* global, T value) {
  __builtin_assume(__isGlobal(global));
  *global = value;
}

// A pointer that is worked out here, and that the compiler does not take apart where it is used.
template <class T>
SENNIT_DEVICE T* settled(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Bypasses L1, so it sees what other blocks of this launch have published.
SENNIT_DEVICE Words load_l2(const void* global, CachePolicy policy) {
  Words words;
  asm volatile("ld.global.cg.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global), "l"(policy.bits)
               : "memory");
  return words;
}

SENNIT_DEVICE Words load(const void* global, CachePolicy policy) { return load_l2(global, policy); }

// One 16-byte store, which the compiler does not always make of an assignment.
SENNIT_DEVICE void store(void* global, const Words& words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

template <class T, int kCount>
SENNIT_DEVICE void store(void* global, const Vector<T, kCount>& values) {
  if constexpr (sizeof(values) == 16) store(global, bits_as<Words>(values));
  if constexpr (sizeof(values) == 8) __stwb(static_cast<uint2*>(global), bits_as<uint2>(values));
  if constexpr (sizeof(values) == 4) *static_cast<uint32_t*>(global) = bits_as<uint32_t>(values);
  if constexpr (sizeof(values) < 4) *static_cast<Vector<T, kCount>*>(global) = values;
}

// Starts a copy of 16 bytes.
SENNIT_DEVICE void copy_async(void* shared, const void* global, CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "l"(policy.bits)
               : "memory");
}

SENNIT_DEVICE void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

SENNIT_DEVICE void copy_or_zero_async(void* shared, const void* global, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(copies ? 16 : 0)
               : "memory");
}

SENNIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the last kPending.
template <int kPending>
SENNIT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// L2 is coherent, so a prefetch is safe even while an earlier kernel still writes the line.
SENNIT_DEVICE void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

#endif

// Of at most 16 bytes, in one access.
template <class T, int kCount>
SENNIT_DEVICE Vector<T, kCount> load_vector(const Vector<T, kCount>* global) {
  if constexpr (sizeof *global == 16)
    return bits_as<Vector<T, kCount>>(load(global));
  else
    return *global;
}

}  // namespace sennit::gpu
