// Shards in units of 8 or 16 bytes: loads and stores at any alignment, and sums in rank order.
#pragma once

#include "gpu/numbers.cuh"
#include "ops/comm/params.h"

namespace sennit::comm {

using Piece = gpu::Words;

// Threads that move data together, here a whole block. Each has the registers for kInFlight pieces.
struct BlockCrew {
  static constexpr int kSize = kWorkers;
  static constexpr int kInFlight = 8;

  SENNIT_DEVICE static uint32_t worker() { return threadIdx.x; }
  SENNIT_DEVICE static void sync() { __syncthreads(); }
  SENNIT_DEVICE static bool all(bool vote) { return __syncthreads_and(vote) != 0; }
};

// For a unit that is misaligned, or crosses the end of a row or of the shard.
static __device__ __noinline__ uint64_t load_bytes(Shard from, uint32_t first) {
  uint64_t bits = 0;
  SENNIT_NO_UNROLL
  for (uint32_t byte = first; byte < min(first + 8, from.bytes); ++byte) {
    const uint32_t row = from.row_of(byte);
    bits |= uint64_t{*from.at(row, byte - row * from.row_bytes)} << 8 * (byte - first);
  }
  return bits;
}

static __device__ __noinline__ void store_bytes(Shard to, uint32_t first, uint64_t bits) {
  SENNIT_NO_UNROLL
  for (uint32_t byte = first; byte < min(first + 8, to.bytes); ++byte, bits >>= 8U) {
    const uint32_t row = to.row_of(byte);
    *to.at(row, byte - row * to.row_bytes) = static_cast<uint8_t>(bits);
  }
}

// Null unless one access can move it.
template <class Unit>
SENNIT_DEVICE Unit* whole_unit(const Shard& shard, uint32_t index) {
  const uint32_t row = shard.row_of(index * sizeof(Unit));
  const uint32_t column = index * sizeof(Unit) - row * shard.row_bytes;
  uint8_t* address = shard.at(row, column);
  const bool whole =
      column + sizeof(Unit) <= shard.row_bytes && bits_as<uint64_t>(address) % sizeof(Unit) == 0;
  return whole ? reinterpret_cast<Unit*>(address) : nullptr;
}

template <class Unit>
SENNIT_DEVICE Unit load(const Shard& from, uint32_t index) {
  if (const Unit* whole = whole_unit<Unit>(from, index)) return *whole;
  gpu::Vector<uint64_t, sizeof(Unit) / 8> parts;
  SENNIT_UNROLL
  for (int i = 0; i < sizeof(Unit) / 8; ++i) parts[i] = load_bytes(from, index * sizeof(Unit) + 8 * i);
  return bits_as<Unit>(parts);
}

template <class Unit>
SENNIT_DEVICE void store(const Shard& to, uint32_t index, const Unit& unit) {
  if (Unit* whole = whole_unit<Unit>(to, index)) {
    *whole = unit;
    return;
  }
  const auto parts = bits_as<gpu::Vector<uint64_t, sizeof(Unit) / 8>>(unit);
  SENNIT_UNROLL
  for (int i = 0; i < sizeof(Unit) / 8; ++i) store_bytes(to, index * sizeof(Unit) + 8 * i, parts[i]);
}

// A NaN in every floating-point type.
template <class Unit>
SENNIT_DEVICE Unit poison() {
  Unit unit;
  SENNIT_UNROLL
  for (uint32_t& word : unit.values) word = UINT32_MAX;
  return unit;
}

// Calls use(index, get(index)) for this worker's indices in `range`, with kDepth of the gets in flight.
// There are kCrew workers.
template <int kDepth, int kCrew = kWorkers, class Get, class Use>
SENNIT_DEVICE void stream_units(Range range, uint32_t worker, Get get, Use use) {
  SENNIT_NO_UNROLL
  for (uint32_t index = range.first + worker; index < range.last; index += kDepth * kCrew) {
    decltype(get(index)) units[kDepth] = {};
    SENNIT_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (index + i * kCrew < range.last) units[i] = get(index + i * kCrew);
    }
    SENNIT_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (index + i * kCrew < range.last) use(index + i * kCrew, units[i]);
    }
  }
}

// Every algorithm adds through this, rank by rank, so all give the same bits.
template <class T, class Unit>
class Sum {
 public:
  SENNIT_DEVICE Sum() {
    SENNIT_UNROLL
    for (float& total : totals_) total = -0.0F;  // adding to it changes no bit, not even of a zero
  }

  SENNIT_DEVICE void add(const Unit& unit) {
    const auto values = bits_as<gpu::Vector<T, kCount>>(unit);
    SENNIT_UNROLL
    for (int i = 0; i < kCount; ++i) totals_[i] += static_cast<float>(values[i]);
  }

  [[nodiscard]] SENNIT_DEVICE Unit rounded() const {
    gpu::Vector<T, kCount> values;
    SENNIT_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<T>(totals_[i]);
    return bits_as<Unit>(values);
  }

 private:
  static constexpr int kCount = sizeof(Unit) / sizeof(T);
  float totals_[kCount];
};

// Calls body(T{}) with the element type.
template <class Body>
SENNIT_DEVICE void with_type(Type type, Body body) {
  if (type == Type::kBFloat16) return body(gpu::bf16{});
  if (type == Type::kFloat16) return body(gpu::fp16{});
  body(gpu::fp32{});
}

}  // namespace sennit::comm
