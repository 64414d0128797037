// Eight neighbours in an array of bf16, fp16 or fp32, whose type is known only at run time.
#pragma once

#include "gpu/memory.cuh"

namespace sennit::gpu {

inline constexpr int kRun = 8;

struct Run {
  float values[kRun];
};

// In these two a run starts at a multiple of 8, and the array is aligned to 16 bytes. Here run i starts at
// first(i), and all the loads are in flight at once.
template <int kCount, class First>
SENNIT_DEVICE void load_runs(const void* array, Type type, First first, Run (&runs)[kCount]) {
  const auto load_as = [&]<class T>(const T* values) {
    constexpr int kEach = 16 / sizeof(T);
    Words words[kCount * kRun / kEach];
    SENNIT_UNROLL
    for (int i = 0; i < kCount * kRun; i += kEach)
      words[i / kEach] = load(values + first(i / kRun) + i % kRun);
    SENNIT_UNROLL
    for (int i = 0; i < kCount * kRun; ++i)
      runs[i / kRun].values[i % kRun] = value_at<T>(words[i / kEach], i % kEach);
  };
  if (type == Type::kFloat32) return load_as(static_cast<const fp32*>(array));
  if (type == Type::kBFloat16) return load_as(static_cast<const bf16*>(array));
  load_as(static_cast<const fp16*>(array));
}

SENNIT_DEVICE void store_run(void* array, Type type, int64_t first, const Run& run) {
  const float* v = run.values;
  if (type == Type::kFloat32) {
    store(static_cast<float*>(array) + first, Vector<float, 4>{v[0], v[1], v[2], v[3]});
    store(static_cast<float*>(array) + first + 4, Vector<float, 4>{v[4], v[5], v[6], v[7]});
    return;
  }
  Words words;
  SENNIT_UNROLL
  for (int i = 0; i < 4; ++i)
    words[i] =
        type == Type::kBFloat16 ? pack_bf16(v[2 * i], v[2 * i + 1]) : pack_fp16(v[2 * i], v[2 * i + 1]);
  store(static_cast<uint16_t*>(array) + first, words);
}

// The first `count` of them, anywhere.
SENNIT_DEVICE void store_part(void* array, Type type, int64_t first, const Run& run, int count) {
  SENNIT_UNROLL
  for (int i = 0; i < kRun; ++i) {
    if (i >= count) break;
    const float value = run.values[i];
    if (type == Type::kFloat32) {
      static_cast<float*>(array)[first + i] = value;
    } else {
      static_cast<uint16_t*>(array)[first + i] =
          type == Type::kBFloat16 ? pack_bf16(value, 0) : pack_fp16(value, 0);
    }
  }
}

}  // namespace sennit::gpu
