// How a rank of a sharded boundary receives its peers' y, and stores it among its own.
#pragma once

#include "ops/comm/portable/epoch.cuh"
#include "ops/comm/portable/handshake.cuh"
#include "ops/comm/portable/records.cuh"

namespace sennit::comm {

// For a whole warp, once the headers have been compared. What does not come is filled with NaNs.
class RecordReader {
 public:
  SENNIT_DEVICE RecordReader(const Records& records, Link& link) : r_(records), link_(link) {}

  // Takes the share of one of so many warps.
  SENNIT_DEVICE void receive(uint32_t warp, uint32_t warps) {
    r_.staged != 0 ? receive<true>(warp, warps) : receive<false>(warp, warps);
  }

 private:
  struct Segment {
    int sender;
    uint32_t token;  // among the sender's own
    uint32_t first;  // this lane's first piece of the record
    int left;        // the segment's pieces from there on
  };

  // Segments come in the order in which the peers finish their tokens.
  template <bool kStaged>
  SENNIT_DEVICE void receive(uint32_t warp, uint32_t warps) {
    constexpr int kDepth =
        (kStaged ? Records::kMostStagedSegment : Records::kMostPacketSegment) / gpu::kLanes;
    SENNIT_NO_UNROLL
    for (uint32_t item = warp; item < r_.all_segments; item += warps) {
      const uint32_t record = r_.segments.into(item);
      const uint32_t number = item - record * r_.segments.value;
      const uint32_t own_token = r_.peers.into(record);
      const int sender = link_.peer(record - own_token * r_.peers.value);
      const uint32_t token = r_.first_tokens[sender] + own_token;
      if (token >= r_.first_tokens[sender + 1]) continue;

      const bool is_row = number < r_.sections[Records::kScales].first_segment;
      const bool is_y = number < r_.sections[Records::kFp8].first_segment;
      const Records::Section& section = r_.sections[is_y     ? Records::kY
                                                    : is_row ? Records::kFp8
                                                             : Records::kScales];
      const Range range = Range{0, section.pieces}.run(number - section.first_segment, r_.segment_pieces);
      const uint32_t index = range.first + gpu::lane();
      const Segment segment{sender, own_token, section.first + index, static_cast<int>(range.last - index)};
      Piece* row = reinterpret_cast<Piece*>(section.rows) + (token * section.pieces + index);

      Piece pieces[kDepth] = {};
      if constexpr (kStaged) pull(segment, pieces);
      if constexpr (!kStaged) unpack(segment, pieces);
      SENNIT_UNROLL
      for (Piece& piece : pieces) piece = link_.healthy() ? piece : poison<Piece>();
      if (is_row) {
        each(segment, pieces, [&](int further, const Piece& piece) { gpu::store(row + further, piece); });
      } else {
        each(segment, pieces,
             [&](int further, const Piece& piece) { store_scales(token, 2 * (index + further), piece); });
      }
      gpu::sync_lanes();
    }
  }

  // Calls body(further, slot) for each of the lane's pieces, which is so many after its first.
  template <class T, int kDepth, class Body>
  SENNIT_DEVICE static void each(const Segment& segment, T (&slots)[kDepth], Body body) {
    SENNIT_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (i * gpu::kLanes < segment.left) body(i * gpu::kLanes, slots[i]);
    }
  }

  template <int kDepth>
  SENNIT_DEVICE void pull(const Segment& segment, Piece (&pieces)[kDepth]) {
    const Piece* first = staged_record(r_, link_, segment.sender, segment.token) + segment.first;
    link_.await_flag(flag_of_record(link_, link_.rank(), segment.sender, segment.token), Stage::kGather,
                     segment.sender);
    each(segment, pieces, [&](int further, Piece& piece) { piece = first[further]; });
  }

  template <int kDepth>
  SENNIT_DEVICE void unpack(const Segment& segment, Piece (&pieces)[kDepth]) {
    const Packet* first =
        packets_of_record(r_, link_, segment.sender, segment.token) + packet_of(segment.first);
    if (r_.quiet != 0 && gpu::lane() == 0)
      link_.receive(*first, Link::peek(*first), Stage::kGather, segment.sender);
    gpu::sync_lanes();
    PeerWait wait;
    for (bool complete = false; !complete && link_.healthy();) {
      Packet seen[kDepth][2] = {};
      each(segment, seen, [&](int further, Packet(&two)[2]) {
        SENNIT_UNROLL
        for (int half = 0; half < 2; ++half) two[half] = Link::peek(first[2 * further + half * kSpanPackets]);
      });
      complete = true;
      each(segment, seen,
           [&](int, Packet(&two)[2]) { complete &= link_.arrived(two[0]) && link_.arrived(two[1]); });
      SENNIT_UNROLL
      for (int i = 0; i < kDepth; ++i) pieces[i] = open_piece(seen[i]);
      if (!complete)
        link_.require(wait.keep_waiting({link_.channel(), Stage::kGather, 1U << segment.sender}));
    }
  }

  SENNIT_DEVICE void store_scales(uint32_t token, uint32_t group, const Piece& two) const {
    SENNIT_UNROLL
    for (uint32_t i = 0; i < 2; ++i) {
      uint8_t* to = r_.y_scale.at(token, group + i);
      if (group + i < r_.groups && r_.scales_are_bytes != 0) *to = static_cast<uint8_t>(two[2 * i]);
      if (group + i < r_.groups && r_.scales_are_bytes == 0) *reinterpret_cast<uint32_t*>(to) = two[2 * i];
    }
  }

  const Records& r_;
  Link& link_;
};

// How each of so many blocks of kWorkers ends: it takes an equal share of the records, and leaves.
SENNIT_DEVICE void receive_and_leave(const ShardedExchange& e, const Ticket& ticket, uint32_t block,
                                     uint32_t blocks) {
  __shared__ bool agreed;
  const Channel& channel = e.scatter.channel;
  const uint32_t thread = gpu::afresh(static_cast<int>(threadIdx.x));
  const uint32_t warp = gpu::uniform(thread / gpu::kLanes);
  Link link(channel, ticket.epoch, ticket.healthy);
  if (warp == 0) Handshake(link, ticket.skipped).verify();
  if (thread == 0) agreed = link.healthy();
  __syncthreads();
  link.require(agreed);
  RecordReader(e.records, link).receive(warp * blocks + block, kWorkers / gpu::kLanes * blocks);
  if (!link.healthy()) report_fault(channel);
  __syncthreads();
  if (thread == 0) TicketCounter::leave(channel);
}

}  // namespace sennit::comm
