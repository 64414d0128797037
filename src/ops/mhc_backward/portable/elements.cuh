// What the portable kernels share: access to elements of any type, and sums in a fixed order.
#pragma once

#include "gpu/memory.cuh"
#include "ops/mhc/mixes.h"
#include "ops/mhc_backward/arguments.h"

namespace sennit::mhc::backward {

using gpu::kLanes;
using Quad = gpu::Vector<float, 4>;

// kWidth consecutive columns of a row.
template <int kWidth>
struct Run {
  float values[kWidth];

  // A load has no branch, or each would wait for the one before. So a 16-bit type is read twice.
  SENNIT_DEVICE static Run load(Type type, const void* data, int64_t at) {
    using Halves = gpu::Vector<uint16_t, kWidth>;
    const int wide = type == Type::kFloat32 ? 1 : 0;
    const auto* first = reinterpret_cast<const Halves*>(static_cast<const uint16_t*>(data) + (at << wide));
    const Halves both[] = {gpu::load_vector(first), gpu::load_vector(first + wide)};
    Run run = bits_as<Run>(both);
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) {
      const auto fp16 = static_cast<float>(bits_as<gpu::fp16>(both[0][k]));
      const float narrow = type == Type::kFloat16 ? fp16 : gpu::low_bf16(both[0][k]);
      run[k] = wide != 0 ? run[k] : narrow;
    }
    return run;
  }

  SENNIT_DEVICE static Run load(const float* data) {
    using Part = gpu::Vector<float, (kWidth < 4 ? kWidth : 4)>;
    Part parts[sizeof(Run) / sizeof(Part)];
    SENNIT_UNROLL
    for (int i = 0; i < sizeof(Run) / sizeof(Part); ++i)
      parts[i] = gpu::load_vector(reinterpret_cast<const Part*>(data) + i);
    return bits_as<Run>(parts);
  }

  SENNIT_DEVICE void store(Type type, void* data, int64_t at) const {
    if (type == Type::kBFloat16) return store(static_cast<gpu::bf16*>(data) + at);
    if (type == Type::kFloat16) return store(static_cast<gpu::fp16*>(data) + at);
    store(static_cast<float*>(data) + at);
  }

  template <class T>
  SENNIT_DEVICE void store(T* data) const {
    constexpr int kCount = sizeof(T) * kWidth > 16 ? kWidth / 2 : kWidth;
    SENNIT_UNROLL
    for (int first = 0; first < kWidth; first += kCount) {
      gpu::Vector<T, kCount> part;
      SENNIT_UNROLL
      for (int k = 0; k < kCount; ++k) part[k] = static_cast<T>(values[first + k]);
      gpu::store(data + first, part);
    }
  }

  SENNIT_DEVICE float& operator[](int k) { return values[k]; }
  SENNIT_DEVICE float operator[](int k) const { return values[k]; }

  SENNIT_DEVICE void add(float factor, const Run& other) {
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) values[k] = fmaf(factor, other[k], values[k]);
  }

  // Returns `sum` plus the dot product.
  SENNIT_DEVICE float dot(const Run& other, float sum) const {
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) sum = fmaf(values[k], other[k], sum);
    return sum;
  }
};

// Calls body(Run<width>{}), with kWidth where rows are made of whole runs, and else with 1.
template <int kWidth, class Body>
SENNIT_DEVICE void with_runs(const Params& p, const Body& body) {
  p.hidden % kWidth == 0 ? body(Run<kWidth>{}) : body(Run<1>{});
}

// 16 bytes of bf16 where the registers can hold that for every stream.
template <int kN>
inline constexpr int kWidthFor = kN == kFewStreams ? 8 : 4;

template <class R>
inline constexpr int kColumnsOf = sizeof(R) / sizeof(float);

// The same columns of a token's streams. Those past the n-th repeat it, and get a weight of zero.
template <class R, int kN>
struct Streams {
  R runs[kN];

  SENNIT_DEVICE static Streams load(const Params& p, const void* data, int64_t token, int column) {
    Streams streams;
    const int64_t first = token * p.streams * p.hidden;
    const int last = column + (p.streams - 1) * p.hidden;
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j)
      streams.runs[j] = R::load(p.type, data, first + min(column + j * p.hidden, last));
    return streams;
  }

  SENNIT_DEVICE R weighted(const float (&weights)[kN]) const {
    R sum{};
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) sum.add(weights[j], runs[j]);
    return sum;
  }

  SENNIT_DEVICE void add_dots(const R& with, float (&dots)[kN]) const {
    SENNIT_UNROLL
    for (int j = 0; j < kN; ++j) dots[j] = runs[j].dot(with, dots[j]);
  }
};

// params.h's g, in a call that has a grad_y.
template <class R>
SENNIT_DEVICE R load_upstream(const Gradients& g, int64_t token, int column) {
  const Params& p = g.call;
  const bool normalises = p.norm_weight != nullptr;
  const R weight = R::load(p.norm_type, normalises ? p.norm_weight : p.fn, column);
  R given = R::load(p.type, g.y, token * p.hidden + column);
  SENNIT_UNROLL
  for (int k = 0; k < kColumnsOf<R>; ++k) given[k] *= normalises ? weight[k] : 1;
  return given;
}

// The sum of parts[term * stride] for every step-th term from `first`. Loads go in batches, for latency.
template <int kWidth>
SENNIT_DEVICE gpu::Vector<float, kWidth> add_up(const gpu::Vector<float, kWidth>* parts, int64_t stride,
                                                int terms, int first = 0, int step = 1) {
  constexpr int kBatch = 8;
  gpu::Vector<float, kWidth> sum{};
  SENNIT_NO_UNROLL
  for (; first < terms; first += kBatch * step) {
    gpu::Vector<float, kWidth> batch[kBatch]{};
    SENNIT_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < terms) batch[i] = parts[(first + i * step) * stride];
    }
    SENNIT_UNROLL
    for (int i = 0; i < kBatch * kWidth; ++i) sum[i % kWidth] += batch[i / kWidth][i % kWidth];
  }
  return sum;
}

}  // namespace sennit::mhc::backward
