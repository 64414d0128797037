// Large collectives. Each rank reads its peers' input where it lies: in their staging buffers, or in
// buffers that they have registered. No byte crosses a link with anything but data in it.
//
// A block takes one chunk, and meets only the same chunk of its peers: once when their input is ready, and
// again when their sums are, or when they have finished with a registered input.
#include "ops/comm/portable/block.cuh"

namespace sennit::comm {

using Piece = gpu::Words;

class Pull {
 public:
  SENNIT_DEVICE Pull(const Params& p, const uint8_t* (&inputs)[kMaxRanks])
      : p_(p),
        inputs_(inputs),
        ticket_(enter_block(p)),
        link_(p.channel, ticket_.epoch, ticket_.healthy),
        chunk_(p.chunk(ticket_.number)) {}

  [[nodiscard]] SENNIT_DEVICE int rank() const { return link_.rank(); }
  [[nodiscard]] SENNIT_DEVICE Range chunk() const { return chunk_; }
  [[nodiscard]] SENNIT_DEVICE Shards input(int owner) const { return p_.x.in(inputs_[owner]); }
  [[nodiscard]] SENNIT_DEVICE Shards staged(int owner) const {
    return p_.x.in(p_.channel.staging(owner, ticket_.epoch));
  }

  // In whole lines, so that two ranks never write to one.
  [[nodiscard]] SENNIT_DEVICE Range share(int owner) const {
    return chunk_.share(owner, link_.world(), 128 / kPieceBytes);
  }

  // Each rank starts with a different peer, which spreads the traffic over the links.
  template <class Body>
  SENNIT_DEVICE void for_each_peer(Body body) const {
    SENNIT_NO_UNROLL
    for (int i = 1; i < link_.world(); ++i) body((rank() + i) % link_.world());
  }

  SENNIT_DEVICE void copy(Range range, const Shards& from, int from_shard, const Shards& to,
                          int to_shard) const {
    if (!is_worker() || !link_.healthy()) return;
    stream_units<4>(
        range, threadIdx.x, [&](uint32_t index) { return load<Piece>(from, from_shard, index); },
        [&](uint32_t index, const Piece& piece) { store(to, to_shard, index, piece); });
  }

  // Calls put(index, sum) for each piece of this rank's shard in `range`.
  template <class Put>
  SENNIT_DEVICE void reduce(Range range, Put put) const {
    constexpr int kBatch = 4;
    if (!is_worker() || !link_.healthy()) return;
    with_type(p_.type, [&]<class T>(T) {
      for (uint32_t index = range.first + threadIdx.x; index < range.last; index += kWorkers) {
        Sum<T, Piece> sum;
        SENNIT_NO_UNROLL
        for (int base = 0; base < link_.world(); base += kBatch) {
          Piece terms[kBatch] = {};
          SENNIT_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            if (base + i < link_.world()) terms[i] = load<Piece>(input(base + i), rank(), index);
          }
          SENNIT_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            if (base + i < link_.world()) sum.add(terms[i]);
          }
        }
        put(index, sum.rounded());
      }
    });
  }

  // `copy_in` stages what peers will read, unless they can read x itself. After this all inputs are ready.
  template <class CopyIn>
  SENNIT_DEVICE void begin(CopyIn copy_in) {
    bool registered = false;
    if (is_worker()) {
      if (p_.channel.header.source.region == 0) copy_in();
    } else {
      Handshake handshake(link_, ticket_.skipped);
      if (ticket_.number == 0) handshake.announce();
      if (ticket_.number == 0) handshake.retag_old_words();
      handshake.verify();
      registered = handshake.locate(p_.x.data, inputs_);
    }
    lent_ = __syncthreads_or(registered) != 0;
    meet(Stage::kFirstShot);
  }

  // What the block wrote before is visible to its peers after, and theirs to it.
  SENNIT_DEVICE void meet(Stage stage) {
    link_.require(__syncthreads_and(link_.healthy()) != 0);
    if (const int peer = static_cast<int>(threadIdx.x); peer < link_.world() && peer != rank()) {
      const int set = stage == Stage::kFirstShot ? 0 : 1;
      gpu::system_fence();
      link_.send(link_.inbox(peer).flags[set][ticket_.number][rank()], {});
      const Packet& flag = link_.inbox().flags[set][ticket_.number][peer];
      link_.receive(flag, Link::peek(flag), stage, peer);
      gpu::system_acquire_fence();
      // A peer that gave up on us may since have changed a registered input.
      if (set == 1 && lent_) link_.require(gpu::load_system(fault_cell(p_.channel)) == 0);
    }
    link_.require(__syncthreads_and(link_.healthy()) != 0);
  }

  // A registered input is its owner's again when the kernel ends, so every peer must be done with it.
  SENNIT_DEVICE void return_inputs() {
    if (lent_) meet(Stage::kSecondShot);
  }

  SENNIT_DEVICE void end() const { leave_block<Piece>(p_, link_, ticket_.number); }

 private:
  const Params& p_;
  const uint8_t* (&inputs_)[kMaxRanks];
  Ticket ticket_;
  Link link_;
  Range chunk_;
  bool lent_ = false;
};

SENNIT_COLLECTIVE(all_reduce_pull_one_shot, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  pull.begin([&] { pull.copy(pull.chunk(), p.x, 0, pull.staged(pull.rank()), 0); });
  pull.reduce(pull.chunk(), [&](uint32_t index, const Piece& sum) { store(p.out, 0, index, sum); });
  pull.return_inputs();
  pull.end();
}

// A rank's own share of its staging buffer holds its sums, since no peer needs its terms there.
SENNIT_COLLECTIVE(all_reduce_pull_two_shot, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  const Shards staged = pull.staged(pull.rank());
  pull.begin([&] { pull.for_each_peer([&](int peer) { pull.copy(pull.share(peer), p.x, 0, staged, 0); }); });
  pull.reduce(pull.share(pull.rank()), [&](uint32_t index, const Piece& sum) {
    store(staged, 0, index, sum);
    store(p.out, 0, index, sum);
  });
  pull.meet(Stage::kSecondShot);
  pull.for_each_peer([&](int peer) { pull.copy(pull.share(peer), pull.staged(peer), 0, p.out, 0); });
  pull.end();
}

SENNIT_COLLECTIVE(reduce_scatter_pull, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  pull.begin([&] {
    pull.for_each_peer([&](int peer) { pull.copy(pull.chunk(), p.x, peer, pull.staged(pull.rank()), peer); });
  });
  pull.reduce(pull.chunk(), [&](uint32_t index, const Piece& sum) { store(p.out, 0, index, sum); });
  pull.return_inputs();
  pull.end();
}

SENNIT_COLLECTIVE(all_gather_pull, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  pull.begin([&] { pull.copy(pull.chunk(), p.x, 0, pull.staged(pull.rank()), 0); });
  pull.copy(pull.chunk(), p.x, 0, p.out, pull.rank());
  pull.for_each_peer([&](int peer) { pull.copy(pull.chunk(), pull.input(peer), 0, p.out, peer); });
  pull.return_inputs();
  pull.end();
}

}  // namespace sennit::comm
