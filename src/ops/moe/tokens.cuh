// The work on a token, in any kernel: its groups, its cast before a product, and the sum of its slots.
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/runs.cuh"
#include "gpu/sync.cuh"
#include "ops/grouped/sm90/params.h"
#include "ops/moe/params.h"

namespace sennit::moe {

using gpu::kRun;
using gpu::Run;

// Those of evenly spaced ids, with all the loads in flight at once. Before the wait for the last launch they
// must pass L1 by.
template <bool kEarly, int kCount>
SENNIT_DEVICE void load_groups(const ExpertsParams& p, int first, int apart, int (&groups)[kCount]) {
  const int end = p.tokens * p.top_k;
  const auto load_as = [&](auto* ids) {
    int64_t own[kCount];
    SENNIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int at = first + i * apart;
      own[i] = at >= end ? -1 : kEarly ? gpu::peek(ids[at]) : ids[at];
    }
    SENNIT_UNROLL
    for (int i = 0; i < kCount; ++i) groups[i] = p.group_of(own[i]);
  };
  if (p.ids.type == Type::kInt32) return load_as(static_cast<int32_t*>(p.ids.data));
  load_as(static_cast<int64_t*>(p.ids.data));
}

// By all lanes, of which neighbours hold a group of the cast.
SENNIT_DEVICE float group_amax(const quantize::QuantizeParams& p, const Run& run) {
  float amax = 0;
  SENNIT_UNROLL
  for (const float value : run.values) amax = fmaxf(amax, fabsf(value));
  amax = gpu::lanes_max<gemm::kGroup / kRun>(amax);
  SENNIT_UNROLL
  for (int apart = gemm::kGroup / kRun; apart < kScaleBlock / kRun; apart *= 2)
    amax = fmaxf(amax, gpu::from_lane_xor(amax, p.block == quantize::Block::k1x32 ? 0 : apart));
  return amax;
}

SENNIT_DEVICE uint2 scaled_bytes(const Run& run, float factor) {
  const auto pair = [&](int i) {
    return gpu::pack_e4m3(run.values[i] * factor, run.values[i + 1] * factor) & 0xFFFFU;
  };
  return {pair(0) | pair(2) << 16U, pair(4) | pair(6) << 16U};
}

// Likewise by all lanes. It stores the scales, and returns the bytes, that quantize does. A run that does not
// exist counts as zeros.
SENNIT_DEVICE uint2 cast_run(const quantize::QuantizeParams& p, int row, int column, const Run& run,
                             bool exists) {
  const float amax = group_amax(p, exists ? run : Run{});
  if (!exists) return {};
  const int side = p.block == quantize::Block::k1x32 ? gemm::kGroup : kScaleBlock;
  const int group = side == gemm::kGroup ? column / gemm::kGroup : column / kScaleBlock;
  return scaled_bytes(run, emit_scale(p, row, group, amax, column == group * side));
}

// A run's FP8 values.
SENNIT_DEVICE void store_bytes(uint8_t* row, int column, uint2 bytes, bool interleaves) {
  using grouped::sm90::interleaved_word;
  if (!interleaves) return gpu::store(row + column, gpu::Vector<uint32_t, 2>{bytes.x, bytes.y});
  const uint32_t first = static_cast<uint32_t>(column) / kRun * 2;
  reinterpret_cast<uint32_t*>(row)[interleaved_word(first)] = bytes.x;
  reinterpret_cast<uint32_t*>(row)[interleaved_word(first + 1)] = bytes.y;
}

// A token's places have a bit for each of its slots that is not skipped. Its arrivals hold them above a count
// of the slots that have delivered their results, so that one trip to memory brings both.
inline constexpr int kCountBits = 8;

SENNIT_DEVICE uint64_t arrivals_for(uint64_t places) { return places << kCountBits; }
SENNIT_DEVICE uint64_t places_of(uint64_t arrivals) { return arrivals >> kCountBits; }

// After a barrier that follows the stores of one slot's results. The last to arrive gets the token's places,
// and can read all its results. The others get 0.
SENNIT_DEVICE uint64_t arrive(uint64_t& arrivals) {
  gpu::release_fence();
  const uint64_t earlier = gpu::draw_ticket(arrivals);
  gpu::acquire_fence();
  return earlier % (1U << kCountBits) + 1 == gpu::count_bits(places_of(earlier)) ? places_of(earlier) : 0;
}

// One run of the token's output, in the order of its slots. A skipped slot's result is never read.
template <int kAtOnce>
SENNIT_DEVICE void sum_slots(const ExpertsParams& p, int token, uint64_t places, int column) {
  Run sums{};
  SENNIT_NO_UNROLL
  for (int first = 0; places != 0; first += kAtOnce, places >>= kAtOnce) {
    const uint16_t* result = p.results + int64_t{token * p.token_slots() + first} * p.hidden + column;
    gpu::Words results[kAtOnce];
    float shares[kAtOnce];
    SENNIT_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const bool is_live = (places >> i & 1U) != 0;
      results[i] = is_live ? gpu::load(result + i * p.hidden) : gpu::Words{};
      shares[i] = is_live ? p.share_at(token, first + i) : 0;
    }
    SENNIT_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if ((places >> i & 1U) == 0) continue;
      SENNIT_UNROLL
      for (int j = 0; j < kRun; ++j)
        sums.values[j] = fmaf(shares[i], gpu::bf16_at(results[i], j), sums.values[j]);
    }
  }
  gpu::store_run(p.out, p.out_type, int64_t{token} * p.hidden + column, sums);
}

}  // namespace sennit::moe
