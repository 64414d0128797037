// How a slice's sums reach the block that has their token.
//
// They travel in packets that carry the launch's tag, so there is no flag and no fence. A token's packets
// lie in its own row of y, which its block overwrites only once it has read them all. So they need no
// workspace, and never reach DRAM. The decode kernel's few lie in the workspace, so that y need not wait,
// and so do those of a row that is too short for them.
#pragma once

#include "gpu/memory.cuh"
#include "gpu/numbers.cuh"
#include "gpu/wait.cuh"
#include "ops/mhc/sm90/params.h"

namespace sennit::mhc::sm90 {

struct alignas(16) Packet {
  float2 sums;
  uint64_t tag;
};

inline constexpr int kSquaresPacket = kOutputs / 2;
static_assert(sizeof(Packet) == kPacketBytes);

SENNIT_DEVICE uint32_t packet_pitch(const Arguments& a) { return a.packet_pitch / sizeof(Packet); }

SENNIT_DEVICE Packet* packets_of(const Arguments& a, uint32_t token) {
  return static_cast<Packet*>(a.packets) + uint64_t{token} * packet_pitch(a);
}

// Each half of the warp takes every other token. A lane adds up a packet's sums over the warps, in order.
SENNIT_DEVICE void send_sums(const Arguments& a, const Sums (&warp_sums)[kConsumerWarps], uint32_t tile,
                             int slice, uint64_t tag) {
  constexpr int kRounds = kTileTokens / 2;
  const uint32_t half = gpu::lane() / 16;
  const uint32_t packet = gpu::lane() % 16;
  const bool squares = packet >= kSquaresPacket;
  const float* first = squares ? warp_sums[0].squares : &warp_sums[0].products[half][2 * packet];
  float2 sums[kRounds];
  SENNIT_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const float* terms = first + round * (squares ? 2 : 2 * kOutputs);
    float2& sum = sums[round] = *reinterpret_cast<const float2*>(terms);
    SENNIT_UNROLL
    for (int warp = 1; warp < kConsumerWarps; ++warp) {
      const float2 term = *reinterpret_cast<const float2*>(terms + warp * sizeof(Sums) / sizeof(float));
      sum = {sum.x + term.x, sum.y + term.y};
    }
    if (squares) sum.x = sum.y = half == 0 ? sum.x : sum.y;
  }
  const uint32_t token = tile * kTileTokens + half;
  Packet* to = packets_of(a, token) + (slice * kPackets + packet);
  SENNIT_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    if (packet < kPackets && token + 2 * round < a.call.tokens)
      gpu::store_whole(to[2 * round * packet_pitch(a)], Packet{sums[round], tag});
  }
}

// The same sums, of one band that lies first in `warp_sums`. Four lanes share a token.
SENNIT_DEVICE void send_band(const Arguments& a, const Sums (&warp_sums)[kConsumerWarps], uint32_t tile,
                             int slice, int band, uint64_t tag) {
  constexpr int kPairs = kBandRows / 2;
  const int row = gpu::lane() / kPairs;
  const int pair = gpu::lane() % kPairs;
  const auto products = [&](int warp) {
    return *reinterpret_cast<const float2*>(&warp_sums[warp].products[row][2 * pair]);
  };
  float2 sum = products(0);
  float squares = warp_sums[0].squares[row];
  SENNIT_UNROLL
  for (int warp = 1; warp < kConsumerWarps; ++warp) {
    sum = {sum.x + products(warp).x, sum.y + products(warp).y};
    squares += warp_sums[warp].squares[row];
  }
  const uint32_t token = tile * kTileTokens + row;
  if (token >= a.call.tokens) return;
  Packet* to = packets_of(a, token) + (slice * kPackets + pair);
  gpu::store_whole(to[band * kPairs], Packet{sum, tag});
  if (band == 0 && kSquaresPacket + pair < kPackets)
    gpu::store_whole(to[kSquaresPacket], Packet{{squares, squares}, tag});
}

// A few SMs may take long to reach a tile, so only a launch in which no work unit moves is stalled.
struct StallLimit : gpu::WaitLimit {
  using Timer = gpu::Watchdog;
  static constexpr uint32_t kPollsPerCheck = 1024;
  static constexpr uint32_t kNapNanoseconds = 500;

  const Arguments& a;

  SENNIT_DEVICE uint32_t& heartbeat() const { return a.state->heartbeat; }
  SENNIT_DEVICE uint64_t timeout_ns() const { return a.timeout_ns; }
  SENNIT_DEVICE void report() const {
    if (gpu::lane() == 0) gpu::report_timeout(a.timeout_flag);
  }
};

// One warp's waits for its tokens' sums.
class Receiver {
 public:
  SENNIT_DEVICE Receiver(const Arguments& a, uint64_t tag) : a_(a), tag_(tag) {}

  [[nodiscard]] SENNIT_DEVICE bool timed_out() const { return wait_.timed_out(); }

  // Whether a large batch's team should call await_quietly. Up to there, latency matters most.
  [[nodiscard]] SENNIT_DEVICE bool is_patient() const { return a_.call.tokens > kEagerTokens * gridDim.x; }

  // Polls one packet of each of the first slices. That adds a trip to L2, but loading them all too early
  // makes a large batch a tenth slower.
  SENNIT_DEVICE void await_quietly(uint32_t token) {
    Packet* packets = packets_of(a_, token);
    const bool polls = gpu::lane() < a_.plan.slices;
    wait_.restart();
    while (gpu::lanes_any(polls && gpu::poll(packets[gpu::lane() * kPackets].tag) != tag_) &&
           wait_.keep_waiting({.a = a_})) {
    }
  }

  // Lane i gets entry i of fn . flat(R), and the lanes after those the sum of flat(R)^2. Two sets of lanes
  // each add up every other slice, in order. A caller may promise that there are at most kMostSlices.
  template <int kMostSlices = kMaxWorkUnits>
  SENNIT_DEVICE float receive(uint32_t token) {
    Packet* packets = packets_of(a_, token);
    wait_.restart();
    float2 sums{};
    SENNIT_NO_UNROLL
    for (int left = a_.plan.slices; left > 0;) {
      // The usual hidden sizes take one trip to L2.
      const int added = kMostSlices > 20 && left >= 28  ? try_to_add<28, 28>(packets, left, sums)
                        : kMostSlices > 16 && left > 16 ? try_to_add<16, 20>(packets, left, sums)
                        : kMostSlices > 8 && left > 8   ? try_to_add<8, 16>(packets, left, sums)
                                                        : try_to_add<0, 8>(packets, left, sums);
      if (added == 0 && !wait_.keep_waiting({.a = a_})) break;
      left -= added;
      packets += added * kPackets;
    }
    sums.x += __shfl_down_sync(gpu::kAllLanes, sums.x, kPackets);
    sums.y += __shfl_down_sync(gpu::kAllLanes, sums.y, kPackets);
    const int source = min(gpu::lane() / 2, kSquaresPacket);
    const float2 pair{gpu::from_lane(sums.x, source), gpu::from_lane(sums.y, source)};
    return gpu::lane() % 2 == 0 ? pair.x : pair.y;
  }

 private:
  static constexpr uint32_t kEagerTokens = 2;  // for each block
  static constexpr int kQuickRetries = 16;     // for each that the bounded wait counts

  // Of the slices that are left, which are more than kSure, takes up to kSlices: all or none. Returns kSlices
  // or 0.
  template <int kSure, int kSlices>
  SENNIT_DEVICE int try_to_add(const Packet* packets, int left, float2& sums) const {
    const Packet* own = gpu::settled(packets + min(gpu::lane(), 2 * kPackets - 1));
    const int own_left = left - (gpu::lane() >= kPackets);
    Packet seen[kSlices / 2];
    SENNIT_NO_UNROLL
    for (int tries = 0;; ++tries) {
      SENNIT_UNROLL
      for (int i = 0; i < kSlices / 2; ++i)
        seen[i] =
            2 * i < kSure || 2 * i < own_left ? gpu::load_whole(own[i * 2 * kPackets]) : Packet{{}, tag_};
      uint64_t differences = 0;
      SENNIT_UNROLL
      for (const Packet& packet : seen) differences |= packet.tag ^ tag_;
      if (!gpu::lanes_any(differences != 0)) break;
      if (tries == kQuickRetries) return 0;
    }
    SENNIT_UNROLL
    for (const Packet& packet : seen) sums = {sums.x + packet.sums.x, sums.y + packet.sums.y};
    return kSlices;
  }

  const Arguments& a_;
  uint64_t tag_;
  gpu::BoundedWait<StallLimit> wait_;
};

}  // namespace sennit::mhc::sm90
