// Where a sharded boundary's y lies on its way to the peers.
//
// Few tokens go in packets, which need no fence. A block writes them once: to a pair's peer, or else to its
// own inbox, where the peers poll for them. Writing them to seven peers would take its one SM several times
// as long. Many tokens go into the staging buffer, each with a flag after it.
#pragma once

#include "ops/comm/portable/pieces.cuh"

namespace sennit::comm {

SENNIT_DEVICE Packet* packets_of_record(const Records& r, const Link& link, int sender, uint32_t token) {
  return &link.inbox(link.world() == 2 ? sender ^ 1 : sender).data[r.first + token * 2 * r.pieces];
}

SENNIT_DEVICE Piece* staged_record(const Records& r, const Link& link, int sender, uint32_t token) {
  return reinterpret_cast<Piece*>(link.channel().staging(sender, link.epoch())) +
         (r.first + token * r.pieces);
}

SENNIT_DEVICE Packet& flag_of_record(const Link& link, int to, int sender, uint32_t token) {
  return link.inbox(to).flags[1][token][sender];
}

}  // namespace sennit::comm
