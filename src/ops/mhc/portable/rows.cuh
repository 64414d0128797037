// The portable boundary's two forms, and how they read and write rows 16 bytes at a time.
#pragma once

#include "gpu/memory.cuh"
#include "ops/mhc/portable/params.h"

namespace sennit::mhc::portable {

using gpu::kLanes;
using gpu::Words;

inline constexpr int kWarps = kThreads / kLanes;

SENNIT_DEVICE int thread() { return gpu::afresh(static_cast<int>(threadIdx.x)) & (kThreads - 1); }

template <class T>
inline constexpr int kVector = sizeof(Words) / sizeof(T);

// What a kernel knows of a call. The usual one has four streams, and rows that are short and aligned.
template <class T, bool kIsUsual>
struct Form {
  using Element = T;
  static constexpr bool kUsual = kIsUsual;
  static constexpr int kMostStreams = kUsual ? kUsualStreams : kMaxStreams;
  static constexpr int kStepColumns = kStepBytes / sizeof(T);

  SENNIT_DEVICE static int streams(const Params& p) { return kUsual ? kUsualStreams : p.streams; }
  SENNIT_DEVICE static bool aligned(const Params& p) { return kUsual || p.hidden % kVector<T> == 0; }

  // From `at`, which is `column` of a row of E. Past the row's end it gives zeros.
  template <class E, class... Policy>
  SENNIT_DEVICE static Words load(const Params& p, const E* at, int column, Policy... policy) {
    if (aligned(p)) return column < p.hidden ? gpu::load(at, policy...) : Words{};
    // Ragged rows are rare, so short code matters more than speed. The values are shifted in, last first.
    Words words{};
    SENNIT_NO_UNROLL
    for (int i = min(kVector<E>, p.hidden - column) - 1; i >= 0; --i) {
      SENNIT_UNROLL
      for (int k = 3; k > 0; --k)
        words[k] = sizeof(E) == 4 ? words[k - 1] : words[k] << 16U | words[k - 1] >> 16U;
      const E value = at[i];
      if constexpr (sizeof(E) == 4) words[0] = bits_as<uint32_t>(value);
      if constexpr (sizeof(E) == 2) words[0] = words[0] << 16U | bits_as<uint16_t>(value);
    }
    return words;
  }

  // The same with no test, in the usual form: past the row's end it reads the last vector again.
  SENNIT_DEVICE static int within(const Params& p, int column) {
    return kUsual ? min(column, p.hidden - kVector<T>) : column;
  }

  template <class E, class... Policy>
  SENNIT_DEVICE static Words load_within(const Params& p, const E* at, int column, Policy... policy) {
    return kUsual ? gpu::load(at, policy...) : load(p, at, column, policy...);
  }

  // One vector's worth of columns, as E.
  template <class E, int kWords>
  SENNIT_DEVICE static void store(const Params& p, E* at, int column, gpu::Vector<uint32_t, kWords> words) {
    if (aligned(p)) {
      if (column < p.hidden) gpu::store(at, words);
      return;
    }
    SENNIT_NO_UNROLL
    for (int i = 0; i < min(kVector<T>, p.hidden - column); ++i) {
      at[i] = bits_as<gpu::Vector<E, kVector<T>>>(words)[0];
      SENNIT_UNROLL
      for (int k = 0; k < kWords; ++k) {
        const uint64_t next = k + 1 < kWords ? words[k + 1] : 0;
        words[k] = static_cast<uint32_t>((next << 32U | words[k]) >> (8 * sizeof(E)));
      }
    }
  }
};

// Rounds value(0), value(1) and so on to T.
template <class T, class Value>
SENNIT_DEVICE Words rounded(Value value) {
  Words words;
  SENNIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (gpu::kSame<T, gpu::bf16>) words[i] = gpu::pack_bf16(value(2 * i), value(2 * i + 1));
    if constexpr (gpu::kSame<T, gpu::fp16>) words[i] = gpu::pack_fp16(value(2 * i), value(2 * i + 1));
    if constexpr (gpu::kSame<T, gpu::fp32>) words[i] = __float_as_uint(value(i));
  }
  return words;
}

// A task's group of tokens, and its part of the workspace.
struct Group {
  int first;
  int tokens;
  int sums;  // of each token
  float* workspace;

  SENNIT_DEVICE Group(const Arguments& a, uint32_t index, int streams)
      : first(static_cast<int>(index) * a.schedule.group_tokens),
        tokens(min(a.schedule.group_tokens, a.call.tokens - first)),
        sums(most_sums(streams)),
        workspace(a.sums + int64_t{first} * a.schedule.slices * sums) {}

  [[nodiscard]] SENNIT_DEVICE int tiles() const { return ceil_div<uint32_t>(tokens, kTileTokens); }
  [[nodiscard]] SENNIT_DEVICE int slice_floats() const { return (tokens + 3 & ~3) * sums; }
};

}  // namespace sennit::mhc::portable
