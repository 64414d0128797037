// The steps of a two-shot all-reduce in packets, which the fused boundaries use too.
//
// Ranks own spans of packets in turn. An inbox holds each rank's terms of the spans that its rank owns, and
// after them every sum. `get(packet)` gives this rank's term.
#pragma once

#include "ops/comm/portable/link.cuh"
#include "ops/comm/portable/units.cuh"

namespace sennit::comm {

class TwoShot {
 public:
  SENNIT_DEVICE TwoShot(Link& link, Owners owners) : link_(link), world_(link.world()), owners_(owners) {}

  [[nodiscard]] SENNIT_DEVICE int owner(uint32_t packet) const {
    return packet / kSpanPackets - owners_.round_of(packet) * world_;
  }
  [[nodiscard]] SENNIT_DEVICE uint32_t first_sum() const { return world_ * owners_.pitch; }

  // Waits for nobody.
  template <int kDepth = 4, int kCrew = kWorkers, class Get>
  SENNIT_DEVICE void scatter(Range chunk, uint32_t worker, Get get) const {
    stream_units<kDepth, kCrew>(chunk, worker, get, [&](uint32_t packet, const Payload& term) {
      const uint32_t index = owners_.round_of(packet) * kSpanPackets + packet % kSpanPackets;
      if (const int to = owner(packet); to != link_.rank()) {
        link_.send(link_.inbox(to).data[link_.rank() * owners_.pitch + index], term);
      }
    });
  }

  // Sums what this rank owns of the chunk, and sends it to every rank, itself included.
  template <class T, int kBatch, int kCrew = kWorkers, class Get>
  SENNIT_DEVICE void reduce(Range chunk, uint32_t worker, Get get) {
    const uint32_t last = owned_before(chunk.last);
    SENNIT_NO_UNROLL
    for (uint32_t index = owned_before(chunk.first) + worker; index < last; index += kCrew) {
      const uint32_t packet =
          (index / kSpanPackets * world_ + link_.rank()) * kSpanPackets + index % kSpanPackets;
      Sum<T, Payload> sum;
      link_.receive_all<kBatch>(link_.everyone(), index, owners_.pitch, get(packet),
                                [&](int, const Payload& term) { sum.add(term); });
      const Payload total = sum.rounded();
      SENNIT_NO_UNROLL
      for (int to = 0; to < world_; ++to) link_.send(link_.inbox(to).data[first_sum() + packet], total);
    }
  }

  SENNIT_DEVICE void gather(Range chunk, uint32_t worker, const Shard& out) {
    const Packet* sums = &link_.inbox().data[first_sum()];
    stream_units<4>(
        chunk, worker, [&](uint32_t packet) { return Link::peek(sums[packet]); },
        [&](uint32_t packet, const Packet& seen) {
          store(out, packet, link_.receive(sums[packet], seen, Stage::kSecondShot, owner(packet)));
        });
  }

 private:
  SENNIT_DEVICE uint32_t owned_before(uint32_t packet) const {
    const uint32_t round = owners_.round_of(packet);
    const auto into_span = static_cast<int>(packet - (round * world_ + link_.rank()) * kSpanPackets);
    return round * kSpanPackets + min(max(into_span, 0), static_cast<int>(kSpanPackets));
  }

  Link& link_;
  uint32_t world_;
  Owners owners_;
};

}  // namespace sennit::comm
