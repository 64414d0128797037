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

// At this size the instructions count, so equal shards have code of their own.
struct EqualShards {
  const Params& p;

  SENNIT_DEVICE Shard operator[](int rank) const {
    const Operands& x = p.operands;
    return {x.whole + uint64_t{x.step} * rank, x.in_whole.bytes, x.in_whole.row_bytes, x.pitch};
  }
  SENNIT_DEVICE bool has(int rank, uint32_t /*packet*/) const { return rank < p.channel.world; }
  SENNIT_DEVICE uint32_t holders(uint32_t /*packet*/) const { return (1U << p.channel.world) - 1; }
};

struct AnyShards {
  const Params& p;

  SENNIT_DEVICE Shard operator[](int rank) const { return p.operands.shard(rank); }
  SENNIT_DEVICE bool has(int rank, uint32_t packet) const {
    return packet * kPacketBytes < p.operands.cuts[rank].bytes;
  }
  SENNIT_DEVICE uint32_t holders(uint32_t packet) const {
    uint32_t ranks = 0;
    SENNIT_UNROLL
    for (int rank = 0; rank < kMaxRanks; ++rank) ranks |= uint32_t{has(rank, packet)} << rank;
    return ranks;
  }
};

// As `push`, with the shards as the work's last argument. It chooses while the previous kernel ends.
template <class Work>
SENNIT_DEVICE void push_shards(const Params& p, Work work) {
  const auto run = [&](auto shards) { push(p, [&](Link& link, Range chunk) { work(link, chunk, shards); }); };
  p.operands.step != 0 ? run(EqualShards{p}) : run(AnyShards{p});
}

template <class Shards>
SENNIT_DEVICE void send_each_its_shard(const Params& p, const Link& link, Range chunk, Shards shards) {
  for (uint32_t packet = chunk.first + threadIdx.x; packet < chunk.last; packet += kWorkers) {
    Payload payloads[kMaxRanks] = {};
    SENNIT_UNROLL
    for (int to = 0; to < kMaxRanks; ++to) {
      if (shards.has(to, packet)) payloads[to] = load<Payload>(shards[to], packet);
    }
    SENNIT_UNROLL
    for (int to = 0; to < kMaxRanks; ++to) {
      if (shards.has(to, packet) && to != link.rank()) link.send(place(p, link, to, packet), payloads[to]);
    }
  }
}

SENNIT_DEVICE void sum_received(const Params& p, Link& link, Range chunk) {
  const Shard terms = p.operands.in_whole;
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
    send_to_all(p, link, chunk, p.operands.in_whole);
    sum_received(p, link, chunk);
  });
}

SENNIT_COLLECTIVE(all_reduce_push_two_shot, 2) {
  push(p, [&](Link& link, Range chunk) {
    const auto term = [&](uint32_t packet) { return load<Payload>(p.operands.in_whole, packet); };
    TwoShot two_shot(link, p.owners);
    two_shot.scatter(chunk, threadIdx.x, term);
    with_type(p.type, [&]<class T>(T) { two_shot.reduce<T, kMaxRanks>(chunk, threadIdx.x, term); });
    two_shot.gather(chunk, threadIdx.x, p.operands.own);
  });
}

SENNIT_COLLECTIVE(reduce_scatter_push, 2) {
  push_shards(p, [&](Link& link, Range chunk, auto shards) {
    send_each_its_shard(p, link, chunk, shards);
    sum_received(p, link, chunk);
  });
}

SENNIT_COLLECTIVE(all_gather_push, 2) {
  push_shards(p, [&](Link& link, Range chunk, auto shards) {
    send_to_all(p, link, chunk, p.operands.own);
    for (uint32_t packet = chunk.first + threadIdx.x; packet < chunk.last; packet += kWorkers) {
      const Payload own = shards.has(link.rank(), packet) ? load<Payload>(p.operands.own, packet) : Payload{};
      link.receive_all<kMaxRanks>(
          shards.holders(packet), packet, p.units, own,
          [&](int from, const Payload& payload) { store(shards[from], packet, payload); });
    }
  });
}

SENNIT_COLLECTIVE(agree, 2) {
  push(p, [](Link&, Range) {});
}

}  // namespace sennit::comm
