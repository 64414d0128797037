// A sharded boundary's reduce-scatter, by a crew of kCrew threads. A chunk is the same pieces of every rank's
// tokens, as far as each has them.
//
// Terms are pushed to their owner in packets, or staged for it to pull after a flag for each chunk.
#pragma once

#include "ops/comm/portable/pieces.cuh"

namespace sennit::comm {

template <int kCrew>
class Scatter {
 public:
  SENNIT_DEVICE Scatter(const ShardedExchange& exchange, Link& link, uint32_t chunk, uint32_t worker,
                        bool pulled)
      : e_(exchange),
        x_(exchange.scatter.operands),
        link_(link),
        chunk_(chunk),
        worker_(worker),
        pulled_(pulled) {}

  // Waits for no peer. `sync` is a barrier of the crew.
  template <class Sync>
  SENNIT_DEVICE void send(Sync sync) const {
    // An index runs over the chunk once for each peer.
    const auto owner = [&](uint32_t index) { return link_.peer(index >> e_.chunk_shift); };
    const auto piece = [&](uint32_t index) { return first() + (index & (e_.scatter.chunk_units - 1)); };
    const auto exists = [&](uint32_t index) { return piece(index) < pieces_of(owner(index)); };
    stream_units<kDepth, kCrew>(
        {0, link_.healthy() ? (link_.world() - 1U) << e_.chunk_shift : 0}, worker_,
        [&](uint32_t index) { return exists(index) ? terms(x_.whole, owner(index))[piece(index)] : Piece{}; },
        [&](uint32_t index, const Piece& term) {
          if (!exists(index)) return;
          if (pulled_) return gpu::store(terms(staging(link_.rank()), owner(index)) + piece(index), term);
          send_piece(link_, &link_.inbox(owner(index)).data[link_.rank() * e_.term_pitch], piece(index),
                     term);
        });
    if (!pulled_) return;
    sync();
    if (worker_ < link_.world() - 1U) link_.raise_flag(flag(link_.peer(worker_), link_.rank()));
    gpu::sync_lanes();
  }

  // Calls put(packet, sum) for this rank's part of the chunk. The packets are numbered as pieces.cuh does.
  template <class T, int kBatch, class Put>
  SENNIT_DEVICE void reduce(Put put) {
    if (own().first >= own().last) return;
    pulled_ ? reduce_staged<T>(put) : reduce_packets<T, kBatch>(put);
  }

  [[nodiscard]] SENNIT_DEVICE Range own() const {
    return Range{first(), first() + e_.scatter.chunk_units}.below(pieces_of(link_.rank()));
  }

 private:
  static constexpr int kDepth = kMaxRanks;  // pieces in flight

  SENNIT_DEVICE uint32_t first() const { return chunk_ << e_.chunk_shift; }
  SENNIT_DEVICE uint32_t pieces_of(int owner) const { return x_.cuts[owner].bytes / kPieceBytes; }
  SENNIT_DEVICE uint8_t* staging(int rank) const { return link_.channel().staging(rank, link_.epoch()); }
  SENNIT_DEVICE Piece* terms(uint8_t* x, int owner) const {
    return reinterpret_cast<Piece*>(x + x_.cuts[owner].offset);
  }
  SENNIT_DEVICE Packet& flag(int to, int from) const { return link_.inbox(to).flags[0][chunk_][from]; }

  template <class T, int kBatch, class Put>
  SENNIT_DEVICE void reduce_packets(Put put) {
    const Range pieces = own();
    uint8_t* own_terms = x_.shard(link_.rank()).data;
    SENNIT_NO_UNROLL
    for (uint32_t packet = 2 * pieces.first + worker_; piece_of(packet) < pieces.last; packet += kCrew) {
      Sum<T, Payload> sum;
      link_.receive_all<kBatch>(link_.everyone(), packet, e_.term_pitch, payload_in(own_terms, packet),
                                [&](int, const Payload& term) { sum.add(term); });
      put(packet, sum.rounded());
    }
  }

  // With fewer ranks, a thread has more pieces in flight: it has kDepth slots, and a piece takes 2^shift.
  template <class T, class Put>
  SENNIT_DEVICE void reduce_staged(Put put) {
    if (const uint32_t turn = gpu::lane(); turn < link_.world() - 1U)
      link_.await_flag(flag(link_.rank(), link_.peer(turn)), Stage::kFirstShot, link_.peer(turn));
    link_.require(gpu::lanes_all(link_.healthy()));
    gpu::sync_lanes();

    const Range pieces = own();
    const int shift = link_.world() > 4 ? 3 : link_.world() > 2 ? 2 : 1;
    const auto sender = [&](int slot) { return slot & ((1 << shift) - 1); };
    SENNIT_NO_UNROLL
    for (uint32_t base = pieces.first + worker_; base < pieces.last; base += kCrew * (kDepth >> shift)) {
      const auto piece = [&](int slot) { return base + (slot >> shift) * kCrew; };
      const auto is_used = [&](int slot) {
        return sender(slot) < link_.world() && piece(slot) < pieces.last;
      };
      Piece loaded[kDepth] = {};
      SENNIT_UNROLL
      for (int slot = 0; slot < kDepth; ++slot) {
        uint8_t* x = sender(slot) == link_.rank() ? x_.whole : staging(sender(slot));
        if (is_used(slot)) loaded[slot] = terms(x, link_.rank())[piece(slot)];
      }
      Sum<T, Piece> sum;
      SENNIT_UNROLL
      for (int slot = 0; slot < kDepth; ++slot) {
        if (!is_used(slot)) continue;
        sum.add(loaded[slot]);
        if (sender(slot) != link_.world() - 1) continue;
        const auto halves = bits_as<Halves>(sum.rounded());
        SENNIT_UNROLL
        for (int half = 0; half < 2; ++half) put(packet_of(piece(slot), half), halves[half]);
        sum = {};
      }
    }
  }

  const ShardedExchange& e_;
  const Operands& x_;
  Link& link_;
  uint32_t chunk_;
  uint32_t worker_;
  bool pulled_;
};

}  // namespace sennit::comm
