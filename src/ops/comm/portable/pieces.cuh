// Pieces in packets. A piece's two lie a span apart, so that each of a warp's accesses takes whole sectors.
#pragma once

#include "ops/comm/portable/link.cuh"
#include "ops/comm/portable/units.cuh"

namespace sennit::comm {

using Halves = gpu::Vector<Payload, 2>;

SENNIT_DEVICE uint32_t packet_of(uint32_t piece, uint32_t half = 0) {
  return 2 * piece - piece % kSpanPackets + half * kSpanPackets;
}
SENNIT_DEVICE uint32_t piece_of(uint32_t packet) {
  return packet / (2 * kSpanPackets) * kSpanPackets + packet % kSpanPackets;
}
SENNIT_DEVICE uint32_t half_of(uint32_t packet) { return packet / kSpanPackets % 2; }

// What that packet carries of a tensor that is dense and aligned.
SENNIT_DEVICE Payload& payload_in(uint8_t* data, uint32_t packet) {
  return reinterpret_cast<Payload*>(data)[2 * piece_of(packet) + half_of(packet)];
}

// `first` is the first of its packets.
SENNIT_DEVICE void send_piece(const Link& link, Packet* first, const Piece& piece) {
  const auto halves = bits_as<Halves>(piece);
  SENNIT_UNROLL
  for (int half = 0; half < 2; ++half) link.send(first[half * kSpanPackets], halves[half]);
}

SENNIT_DEVICE Piece open_piece(const Packet (&packets)[2]) {
  return bits_as<Piece>(Halves{Link::open(packets[0]), Link::open(packets[1])});
}

}  // namespace sennit::comm
