// A sharded boundary's gather of y. The block that has finished a token reads its outputs back and sends them
// as a record: in packets to every peer, or through its staging buffer and a flag. Any warp can receive.
#pragma once

#include "ops/comm/portable/epoch.cuh"
#include "ops/comm/portable/handshake.cuh"
#include "ops/comm/portable/pieces.cuh"

namespace sennit::comm {

class RecordGather {
 public:
  SENNIT_DEVICE RecordGather(const Records& records, Link& link, bool pulled)
      : r_(records), link_(link), pulled_(pulled) {}

  // For a crew, after a barrier that follows its stores of the token. `sync` is that barrier. It waits for no
  // peer, and after a fault it sends nothing: the token may have been made from a spoilt sum.
  template <int kCrew, class Sync>
  SENNIT_DEVICE void send(uint32_t own_token, uint32_t worker, Sync sync) {
    constexpr int kRowWorkers = kCrew - kSpanPackets;  // the others take the scales
    const uint32_t token = r_.first_tokens[link_.rank()] + own_token;
    const uint32_t fault = gpu::load_system(fault_cell(link_.channel()));
    const auto publish = [&](uint32_t index, const Piece& piece) {
      if (fault != 0) return;
      if (pulled_) return gpu::store(staged(link_.rank(), own_token) + index, piece);
      SENNIT_NO_UNROLL
      for (int turn = 0; turn < link_.world() - 1; ++turn)
        send_piece(link_, packets(link_.peer(turn), link_.world() - 2 - turn, own_token), index, piece);
    };
    if (worker < kRowWorkers) {
      stream_units<6, kRowWorkers>(
          {0, r_.row_pieces()}, worker, [&](uint32_t index) { return *row_piece(token, index); }, publish);
    } else {
      stream_units<1, kSpanPackets>(
          scale_range(), worker - kRowWorkers, [&](uint32_t index) { return load_scales(token, index); },
          publish);
    }
    gpu::sync_lanes();
    if (!pulled_) return;
    sync();
    if (worker < link_.world() - 1U && fault == 0)
      link_.raise_flag(flag(link_.peer(worker), link_.rank(), own_token));
    gpu::sync_lanes();
  }

  // For one of so many warps, once the headers have been compared. What does not come is filled with NaNs.
  SENNIT_DEVICE void receive(uint32_t warp, uint32_t warps) {
    const uint32_t length = gpu::kLanes * (pulled_ ? kPulledDepth : kPushedDepth);
    const uint32_t row_segments = ceil_div(r_.row_pieces(), length);
    const uint32_t segments = row_segments + (r_.scale_bytes != 0 ? 1 : 0);
    const uint32_t peers = link_.world() - 1;
    // In the order in which the peers finish their tokens.
    SENNIT_NO_UNROLL
    for (uint32_t item = warp; item < r_.most_tokens * peers * segments; item += warps) {
      const uint32_t segment = item % segments;
      const Origin from{item / segments % peers, item / segments / peers};
      const int sender = link_.peer(from.turn);
      const uint32_t token = r_.first_tokens[sender] + from.token;
      if (token >= r_.first_tokens[sender + 1]) continue;
      if (segment < row_segments) {
        fetch<true>(from, Range{0, r_.row_pieces()}.run(segment, length),
                    [&](uint32_t index, const Piece& piece) { gpu::store(row_piece(token, index), piece); });
      } else {
        fetch<false>(from, scale_range(),
                     [&](uint32_t index, const Piece& piece) { store_scales(token, index, piece); });
      }
    }
  }

 private:
  static constexpr int kPushedDepth = 4;
  static constexpr int kPulledDepth = 8;

  struct Origin {
    uint32_t turn;   // which peer
    uint32_t token;  // and which of its own
  };

  using Bytes = gpu::Vector<uint8_t, kPieceBytes>;

  SENNIT_DEVICE Range scale_range() const { return {r_.row_pieces(), r_.row_pieces() + r_.scale_pieces()}; }

  SENNIT_DEVICE Piece* row_piece(uint32_t token, uint32_t index) const {
    return index < r_.y_pieces
               ? reinterpret_cast<Piece*>(r_.y) + (token * r_.y_pieces + index)
               : reinterpret_cast<Piece*>(r_.y_fp8) + (token * r_.fp8_pieces + index - r_.y_pieces);
  }

  // Calls body(i, address) for byte i of a piece of scales, which may lie in any layout.
  template <class Body>
  SENNIT_DEVICE void each_scale_byte(uint32_t token, uint32_t index, Body body) const {
    SENNIT_UNROLL
    for (uint32_t i = 0; i < kPieceBytes; ++i) {
      const uint32_t byte = (index - r_.row_pieces()) * kPieceBytes + i;
      const uint32_t group = byte >> r_.scale_shift;
      if (byte < r_.scale_bytes) body(i, r_.y_scale.at(token, group) + (byte - (group << r_.scale_shift)));
    }
  }

  SENNIT_DEVICE Piece load_scales(uint32_t token, uint32_t index) const {
    Bytes bytes{};
    each_scale_byte(token, index, [&](uint32_t i, const uint8_t* at) { bytes[i] = *at; });
    return bits_as<Piece>(bytes);
  }

  SENNIT_DEVICE void store_scales(uint32_t token, uint32_t index, const Piece& piece) const {
    const auto bytes = bits_as<Bytes>(piece);
    each_scale_byte(token, index, [&](uint32_t i, uint8_t* at) { *at = bytes[i]; });
  }

  // An inbox holds the records of its peers in the order of their turns.
  SENNIT_DEVICE Packet* packets(int to, uint32_t turn, uint32_t token) const {
    return &link_.inbox(to).data[r_.first + (turn * r_.most_tokens + token) * 2 * r_.pieces];
  }
  SENNIT_DEVICE Piece* staged(int owner, uint32_t token) const {
    return reinterpret_cast<Piece*>(link_.channel().staging(owner, link_.epoch())) +
           (r_.first + token * r_.pieces);
  }
  SENNIT_DEVICE Packet& flag(int to, int from, uint32_t token) const {
    return link_.inbox(to).flags[1][token][from];
  }

  template <bool kIsDeep, class Use>
  SENNIT_DEVICE void fetch(Origin from, Range range, Use use) {
    const auto checked = [&](uint32_t index, const Piece& piece) {
      use(index, link_.healthy() ? piece : poison<Piece>());
    };
    pulled_ ? pull<kIsDeep ? kPulledDepth : 1>(from, range, checked)
            : unpack<kIsDeep ? kPushedDepth : 1>(from, range, checked);
    gpu::sync_lanes();
  }

  template <int kDepth, class Use>
  SENNIT_DEVICE void pull(Origin from, Range range, Use use) {
    const int sender = link_.peer(from.turn);
    link_.await_flag(flag(link_.rank(), sender, from.token), Stage::kGather, sender);
    const Piece* record = staged(sender, from.token);
    stream_units<kDepth, gpu::kLanes>(range, gpu::lane(), [&](uint32_t index) { return record[index]; }, use);
  }

  // Many warps that polled all their packets would slow down the senders, so they wait for the last alone.
  template <int kDepth, class Use>
  SENNIT_DEVICE void unpack(Origin from, Range range, Use use) {
    const int sender = link_.peer(from.turn);
    const Packet* record = packets(link_.rank(), from.turn, from.token);
    if (r_.eager == 0) {
      const Packet& last = record[packet_of(range.last - 1, 1)];
      link_.receive(last, Link::peek(last), Stage::kGather, sender);
    }
    SENNIT_NO_UNROLL
    for (uint32_t base = range.first + gpu::lane(); base < range.last; base += kDepth * gpu::kLanes) {
      Packet seen[kDepth][2];
      PeerWait wait;
      for (bool complete = false; !complete && link_.healthy();) {
        SENNIT_UNROLL
        for (int i = 0; i < 2 * kDepth; ++i)
          seen[i / 2][i % 2] =
              Link::peek(record[packet_of(min(base + i / 2 * gpu::kLanes, range.last - 1), i % 2)]);
        complete = true;
        SENNIT_UNROLL
        for (int i = 0; i < 2 * kDepth; ++i) complete &= link_.arrived(seen[i / 2][i % 2]);
        if (!complete) link_.require(wait.keep_waiting({link_.channel(), Stage::kGather, 1U << sender}));
      }
      SENNIT_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (base + i * gpu::kLanes < range.last) use(base + i * gpu::kLanes, open_piece(seen[i]));
      }
    }
  }

  const Records& r_;
  Link& link_;
  bool pulled_;
};

// For a whole block of kWorkers, each of which takes an equal share of the records. False after a fault.
SENNIT_DEVICE bool receive_in_block(const ShardedExchange& e, const Ticket& ticket) {
  Link link(e.scatter.channel, ticket.epoch, ticket.healthy);
  if (gpu::warp() == 0) Handshake(link, ticket.skipped).verify();
  link.require(__syncthreads_and(link.healthy()) != 0);
  RecordGather(e.records, link, e.records.pulled != 0)
      .receive(gpu::warp() * gridDim.x + blockIdx.x, kWorkers / gpu::kLanes * gridDim.x);
  return __syncthreads_and(link.healthy()) != 0;
}

}  // namespace sennit::comm
