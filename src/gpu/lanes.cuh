// The kLanes lanes of a warp, which AMD calls a wave. Every lane must take part in each exchange.
#pragma once

#include "gpu/dialect.cuh"

namespace sennit::gpu {

SENNIT_DEVICE int lane() { return static_cast<int>(threadIdx.x % kLanes); }

#ifdef SENNIT_AMD

template <class T>
SENNIT_DEVICE T from_lane(T value, int source) {
  struct Parts {
    int words[sizeof(T) / 4];
  } parts = bits_as<Parts>(value);
  for (int& word : parts.words) word = __builtin_amdgcn_ds_bpermute(source % kLanes * 4, word);
  return bits_as<T>(parts);
}

template <class T>
SENNIT_DEVICE T from_lane_xor(T value, int mask) {
  return from_lane(value, lane() ^ mask);
}

SENNIT_DEVICE uint32_t uniform(uint32_t value) { return __builtin_amdgcn_readfirstlane(value); }

SENNIT_DEVICE uint64_t lanes_voting(bool vote) { return ballot(vote); }

// These three serve a block's last wave too, if it is only partly filled.
SENNIT_DEVICE bool lanes_any(bool vote) { return ballot(vote) != 0; }
SENNIT_DEVICE bool lanes_all(bool vote) { return ballot(!vote) == 0; }
SENNIT_DEVICE uint32_t lanes_or(uint32_t bits) {
  uint32_t all = 0;
  while (const uint64_t more = ballot((bits & ~all) != 0))
    all |= __builtin_amdgcn_readlane(bits, __builtin_ctzll(more));
  return all;
}

SENNIT_DEVICE uint32_t lanes_max_bits(uint32_t bits) {
  SENNIT_UNROLL
  for (int step = 1; step < kLanes; step *= 2) bits = max(bits, from_lane_xor(bits, step));
  return bits;
}

SENNIT_DEVICE int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
SENNIT_DEVICE uint32_t count_bits(uint64_t bits) { return __builtin_popcountll(bits); }

// What a lane wrote before it, the others can read after.
SENNIT_DEVICE void sync_lanes() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#else

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

template <class T>
SENNIT_DEVICE T from_lane(T value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}

template <class T>
SENNIT_DEVICE T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

// The broadcast tells the compiler that the whole warp agrees, so it can use uniform registers.
SENNIT_DEVICE uint32_t uniform(uint32_t value) { return from_lane(value, 0); }

SENNIT_DEVICE uint64_t lanes_voting(bool vote) { return __ballot_sync(kAllLanes, vote); }
SENNIT_DEVICE bool lanes_any(bool vote) { return __any_sync(kAllLanes, vote); }
SENNIT_DEVICE bool lanes_all(bool vote) { return __all_sync(kAllLanes, vote); }
SENNIT_DEVICE uint32_t lanes_or(uint32_t bits) { return __reduce_or_sync(kAllLanes, bits); }
SENNIT_DEVICE uint32_t lanes_max_bits(uint32_t bits) { return __reduce_max_sync(kAllLanes, bits); }
SENNIT_DEVICE int lowest_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }
SENNIT_DEVICE uint32_t count_bits(uint64_t bits) { return __popcll(bits); }
SENNIT_DEVICE void sync_lanes() { __syncwarp(); }

#endif

SENNIT_DEVICE int warp() { return static_cast<int>(uniform(threadIdx.x / kLanes)); }

// Over each aligned run of kWidth lanes. All of them get the same bits.
template <int kWidth = kLanes, class T>
SENNIT_DEVICE T lanes_sum(T value) {
  SENNIT_UNROLL
  for (int step = 1; step < kWidth; step *= 2) value += from_lane_xor(value, step);
  return value;
}

template <int kWidth = kLanes>
SENNIT_DEVICE float lanes_max(float value) {
  SENNIT_UNROLL
  for (int step = 1; step < kWidth; step *= 2) value = fmaxf(value, from_lane_xor(value, step));
  return value;
}

}  // namespace sennit::gpu
