// A sharded boundary's reduce-scatter, by a crew such as BlockCrew. A chunk is the same pieces of every
// rank's tokens, as far as each has them.
//
// Terms are pushed to their owner in packets, or staged for it to pull after a flag. A rank waits for no
// more than that its peers have sent the pieces up to its chunk's end, so their chunks may be of other
// lengths.
//
// A crew is few warps, so its time is that of its instructions. The loops over ranks are unrolled, which
// makes each address a constant, and with fewer ranks a thread has more pieces in flight.
#pragma once

#include "ops/comm/portable/pieces.cuh"

namespace sennit::comm {

template <class Crew>
class Scatter {
 public:
  SENNIT_DEVICE Scatter(const ShardedExchange& exchange, Link& link, uint32_t chunk)
      : e_(exchange), x_(exchange.scatter.operands), link_(link), chunk_(chunk) {}

  // These wait for no peer.
  SENNIT_DEVICE void push_to_peer() const { send<1>(pusher()); }
  SENNIT_DEVICE void push() const { send_to_any(pusher()); }

  SENNIT_DEVICE void stage() const {
    uint8_t* staged = staging(link_.rank());
    send_to_any([&](int owner, uint32_t piece, uint32_t further, const Piece& term) {
      gpu::store(terms(staged, owner) + piece + further, term);
    });
    Crew::sync();
    each_flag(
        [&](int peer, uint32_t flag) { link_.raise_flag(link_.inbox(peer).flags[0][flag][link_.rank()]); });
  }

  // Calls put(packet, sum) for this rank's part of the chunk. pieces.cuh numbers the packets.
  template <class T, int kBatch, class Put>
  SENNIT_DEVICE void reduce_pushed(Put put) {
    const Range pieces = part_of(link_.rank());
    SENNIT_NO_UNROLL
    for (uint32_t packet = 2 * pieces.first + Crew::worker(); piece_of(packet) < pieces.last;
         packet += kCrew) {
      Sum<T, Payload> sum;
      link_.receive_all<kBatch>(link_.everyone(), packet, e_.term_pitch, payload_in(x_.in_whole.data, packet),
                                [&](int, const Payload& term) { sum.add(term); });
      put(packet, sum.rounded());
    }
  }

  // Stores that part among the `sums` of all this rank's tokens.
  template <class T>
  SENNIT_DEVICE void reduce_staged(Piece* sums) {
    if (const Range pieces = part_of(link_.rank()); pieces.first >= pieces.last) return;
    each_flag([&](int peer, uint32_t flag) {
      link_.await_flag(link_.inbox().flags[0][flag][peer], Stage::kFirstShot, peer);
    });
    link_.require(Crew::all(link_.healthy()));
    link_.world() > 4 ? pull<T, 8>(sums) : link_.world() > 2 ? pull<T, 4>(sums) : pull<T, 2>(sums);
  }

 private:
  static constexpr int kCrew = Crew::kSize;
  static constexpr int kInFlight = Crew::kInFlight;

  SENNIT_DEVICE Range chunk() const { return e_.scatter.chunk(chunk_); }
  SENNIT_DEVICE uint32_t pieces_of(int owner) const { return x_.cuts[owner].bytes / kPieceBytes; }
  SENNIT_DEVICE Range part_of(int owner) const { return chunk().below(pieces_of(owner)); }
  SENNIT_DEVICE uint8_t* staging(int rank) const { return link_.channel().staging(rank, link_.epoch()); }
  SENNIT_DEVICE Piece* terms(uint8_t* x, int owner) const {
    return reinterpret_cast<Piece*>(x + x_.cuts[owner].offset);
  }

  // The crew shares out the chunk's flags, for each peer.
  template <class Body>
  SENNIT_DEVICE void each_flag(Body body) const {
    const Range flags = Range{0, e_.flags}.run(chunk_, e_.chunk_flags);
    const uint32_t turn = Crew::worker() % kMaxRanks;
    SENNIT_NO_UNROLL
    for (uint32_t flag = flags.first + Crew::worker() / kMaxRanks; flag < flags.last;
         flag += kCrew / kMaxRanks) {
      if (turn < link_.world() - 1U) body(link_.peer(turn), flag);
    }
    gpu::sync_lanes();
  }

  SENNIT_DEVICE auto pusher() const {
    return [this](int owner, uint32_t piece, uint32_t further, const Piece& term) {
      Packet* to = &link_.inbox(owner).data[link_.rank() * e_.term_pitch + packet_of(piece)];
      send_piece(link_, to + 2 * further, term);
    };
  }

  template <class Put>
  SENNIT_DEVICE void send_to_any(Put put) const {
    link_.world() > 4 ? send<8>(put) : link_.world() > 2 ? send<4>(put) : send<1>(put);
  }

  // Calls put(owner, piece, further, term) with the term that is `further` pieces after `piece`. One owner is
  // the only peer.
  template <int kOwners, class Put>
  SENNIT_DEVICE void send(Put put) const {
    constexpr int kDepth = kInFlight / kOwners;
    if (!link_.healthy()) return;
    const Range pieces = chunk();
    SENNIT_NO_UNROLL
    for (uint32_t piece = pieces.first + Crew::worker(); piece < pieces.last; piece += kDepth * kCrew) {
      const auto each_term = [&](auto body) {
        SENNIT_UNROLL
        for (int slot = 0; slot < kInFlight; ++slot) {
          const int owner = kOwners == 1 ? link_.rank() ^ 1 : slot / kDepth;
          const uint32_t further = slot % kDepth * kCrew;
          if (owner != link_.rank() && piece + further < min(pieces.last, pieces_of(owner)))
            body(slot, owner, further);
        }
      };
      Piece loaded[kInFlight] = {};
      each_term([&](int slot, int owner, uint32_t further) {
        loaded[slot] = (terms(x_.whole, owner) + piece)[further];
      });
      each_term([&](int slot, int owner, uint32_t further) { put(owner, piece, further, loaded[slot]); });
    }
  }

  template <class T, int kRanks>
  SENNIT_DEVICE void pull(Piece* sums) const {
    constexpr int kDepth = kInFlight / kRanks;
    const Range pieces = part_of(link_.rank());
    const uint64_t first = x_.in_whole.data - x_.whole;
    SENNIT_NO_UNROLL
    for (uint32_t piece = pieces.first + Crew::worker(); piece < pieces.last; piece += kDepth * kCrew) {
      Piece loaded[kDepth][kRanks] = {};
      SENNIT_UNROLL
      for (int rank = 0; rank < kRanks; ++rank) {
        const uint8_t* x = rank == link_.rank() ? x_.whole : staging(rank);
        const Piece* from = reinterpret_cast<const Piece*>(x + first) + piece;
        SENNIT_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          if (rank < link_.world() && piece + i * kCrew < pieces.last) loaded[i][rank] = from[i * kCrew];
        }
      }
      SENNIT_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (piece + i * kCrew >= pieces.last) break;
        Sum<T, Piece> sum;
        SENNIT_UNROLL
        for (int rank = 0; rank < kRanks; ++rank) {
          if (rank < link_.world()) sum.add(loaded[i][rank]);
        }
        gpu::store(sums + piece + i * kCrew, sum.rounded());
      }
    }
  }

  const ShardedExchange& e_;
  const Operands& x_;
  Link& link_;
  uint32_t chunk_;
};

}  // namespace sennit::comm
