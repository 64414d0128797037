// Small collectives. Workers write packets straight from x into their peers' inboxes and poll their own, so
// a shot costs one crossing and no fence. Meanwhile the last warp exchanges headers.
//
// A chunk is the same packets of every shard, as far as each has them.
// A block takes one chunk, and waits only for the same chunk of its peers. The thread that reads a packet of
// x either writes that packet of the output or feeds the one that does, so the output may be x itself.
#include "ops/comm/portable/block.cuh"
#include "ops/comm/portable/two_shot.cuh"

namespace sennit::comm {

template <class Work>
SENNIT_DEVICE void push(const Params& p, Work work) {
  const Ticket ticket = enter_block(p.channel, p.chunks);
  Link link(p.channel, ticket.epoch, ticket.healthy);
  if (is_worker()) {
    work(link, p.chunk(ticket.number));
  } else {
    Handshake handshake(link, ticket.skipped);
    if (ticket.number == 0) handshake.announce();
    if (ticket.number == 0) handshake.retag_old_words();
    handshake.verify();
  }
  leave_block<Payload>(p, link, ticket.number);
}

// In one shot, an inbox holds a whole shard from each rank.
SENNIT_DEVICE Packet& place(const Params& p, const Link& link, int to, uint32_t packet) {
  return link.inbox(to).data[link.rank() * p.units + packet];
}

SENNIT_DEVICE void send_to_all(const Params& p, const Link& link, Range chunk, const Shard& x) {
  stream_units<4>(
      chunk.below(x.units(kPacketBytes)), threadIdx.x,
      [&](uint32_t packet) { return load<Payload>(x, packet); },
      [&](uint32_t packet, const Payload& payload) {
        SENNIT_NO_UNROLL
        for (int to = 0; to < link.world(); ++to) {
          if (to != link.rank()) link.send(place(p, link, to, packet), payload);
        }
      });
}

// The ranks whose shards have this packet.
SENNIT_DEVICE uint32_t holders(const Params& p, uint32_t packet) {
  uint32_t ranks = 0;
  SENNIT_UNROLL
  for (int rank = 0; rank < kMaxRanks; ++rank)
    ranks |= uint32_t{packet * kPacketBytes < p.operands.cuts[rank].bytes} << rank;
  return ranks;
}

SENNIT_DEVICE void send_each_its_shard(const Params& p, const Link& link, Range chunk) {
  for (uint32_t packet = chunk.first + threadIdx.x; packet < chunk.last; packet += kWorkers) {
    const uint32_t owners = holders(p, packet) & ~(1U << link.rank());
    Payload payloads[kMaxRanks] = {};
    SENNIT_UNROLL
    for (int to = 0; to < kMaxRanks; ++to) {
      if ((owners >> to & 1U) != 0) payloads[to] = load<Payload>(p.operands.shard(to), packet);
    }
    SENNIT_UNROLL
    for (int to = 0; to < kMaxRanks; ++to) {
      if ((owners >> to & 1U) != 0) link.send(place(p, link, to, packet), payloads[to]);
    }
  }
}

SENNIT_DEVICE void sum_received(const Params& p, Link& link, Range chunk) {
  const Shard terms = p.operands.shard(link.rank());
  chunk = chunk.below(terms.units(kPacketBytes));
  with_type(p.type, [&]<class T>(T) {
    for (uint32_t packet = chunk.first + threadIdx.x; packet < chunk.last; packet += kWorkers) {
      Sum<T, Payload> sum;
      link.receive_all<kMaxRanks>(link.everyone(), packet, p.units, load<Payload>(terms, packet),
                                  [&](int, const Payload& term) { sum.add(term); });
      store(p.operands.own, packet, sum.rounded());
    }
  });
}

SENNIT_COLLECTIVE(all_reduce_push_one_shot, 2) {
  push(p, [&](Link& link, Range chunk) {
    send_to_all(p, link, chunk, p.operands.shard(0));
    sum_received(p, link, chunk);
  });
}

SENNIT_COLLECTIVE(all_reduce_push_two_shot, 2) {
  push(p, [&](Link& link, Range chunk) {
    const auto term = [&](uint32_t packet) { return load<Payload>(p.operands.shard(0), packet); };
    TwoShot two_shot(link, p.owners);
    two_shot.scatter(chunk, threadIdx.x, term);
    with_type(p.type, [&]<class T>(T) { two_shot.reduce<T, kMaxRanks>(chunk, threadIdx.x, term); });
    two_shot.gather(chunk, threadIdx.x, p.operands.own);
  });
}

SENNIT_COLLECTIVE(reduce_scatter_push, 2) {
  push(p, [&](Link& link, Range chunk) {
    send_each_its_shard(p, link, chunk);
    sum_received(p, link, chunk);
  });
}

SENNIT_COLLECTIVE(all_gather_push, 2) {
  push(p, [&](Link& link, Range chunk) {
    send_to_all(p, link, chunk, p.operands.own);
    for (uint32_t packet = chunk.first + threadIdx.x; packet < chunk.last; packet += kWorkers) {
      const uint32_t senders = holders(p, packet);
      const Payload own =
          (senders >> link.rank() & 1U) != 0 ? load<Payload>(p.operands.own, packet) : Payload{};
      link.receive_all<kMaxRanks>(senders, packet, p.units, own, [&](int from, const Payload& payload) {
        store(p.operands.shard(from), packet, payload);
      });
    }
  });
}

SENNIT_COLLECTIVE(agree, 2) {
  push(p, [](Link&, Range) {});
}

}  // namespace sennit::comm
