// Large collectives. Each rank reads its peers' input where it lies: in their staging buffers, or in
// buffers that they have registered. No byte crosses a link with anything but data in it.
//
// A block takes one chunk, and meets only the same chunk of its peers: once when their input is ready, and
// again when their sums are, or when they have finished with a registered input.
#include "ops/comm/portable/block.cuh"

namespace sennit::comm {

class Pull {
 public:
  SENNIT_DEVICE Pull(const Params& p, const uint8_t* (&inputs)[kMaxRanks])
      : p_(p),
        inputs_(inputs),
        ticket_(enter_block(p.channel, p.chunks)),
        link_(p.channel, ticket_.epoch, ticket_.healthy),
        chunk_(p.chunk(ticket_.number)) {}

  [[nodiscard]] SENNIT_DEVICE int rank() const { return link_.rank(); }
  [[nodiscard]] SENNIT_DEVICE Range chunk() const { return chunk_; }
  [[nodiscard]] SENNIT_DEVICE const uint8_t* input(int owner) const { return inputs_[owner]; }
  [[nodiscard]] SENNIT_DEVICE const uint8_t* staging(int owner) const {
    return p_.channel.staging(owner, ticket_.epoch);
  }
  // That shard of a whole x, in the owner's staging buffer.
  [[nodiscard]] SENNIT_DEVICE Shard staged(int owner, int shard = 0) const {
    return p_.operands.shard_in(staging(owner), shard);
  }

  // In whole lines, so that two ranks never write to one.
  [[nodiscard]] SENNIT_DEVICE Range share(int owner) const {
    return chunk_.share(owner, link_.world(), 128 / kPieceBytes);
  }

  template <class Body>
  SENNIT_DEVICE void for_each_peer(Body body) const {
    SENNIT_NO_UNROLL
    for (int turn = 0; turn < link_.world() - 1; ++turn) body(link_.peer(turn));
  }

  SENNIT_DEVICE void copy(Range range, const Shard& from, const Shard& to) const {
    if (!is_worker() || !link_.healthy()) return;
    stream_units<4>(
        range.below(from.units(kPieceBytes)), threadIdx.x,
        [&](uint32_t index) { return load<Piece>(from, index); },
        [&](uint32_t index, const Piece& piece) { store(to, index, piece); });
  }

  // Calls put(index, sum) for each piece of this rank's shard in `range`.
  template <class Put>
  SENNIT_DEVICE void reduce(Range range, Put put) const {
    constexpr int kBatch = 4;
    if (!is_worker() || !link_.healthy()) return;
    range = range.below(p_.operands.own.units(kPieceBytes));
    with_type(p_.type, [&]<class T>(T) {
      for (uint32_t index = range.first + threadIdx.x; index < range.last; index += kWorkers) {
        Sum<T, Piece> sum;
        SENNIT_NO_UNROLL
        for (int base = 0; base < link_.world(); base += kBatch) {
          Piece terms[kBatch] = {};
          SENNIT_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            if (base + i < link_.world())
              terms[i] = load<Piece>(p_.operands.own_shard_in(input(base + i)), index);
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
      registered = handshake.locate(p_.operands.whole, inputs_);
    }
    lent_ = __syncthreads_or(registered) != 0;
    meet(Stage::kFirstShot);
  }

  // What the block wrote before is visible to its peers after, and theirs to it.
  SENNIT_DEVICE void meet(Stage stage) {
    link_.require(__syncthreads_and(link_.healthy()) != 0);
    if (const int peer = static_cast<int>(threadIdx.x); peer < link_.world() && peer != rank()) {
      const int set = stage == Stage::kFirstShot ? 0 : 1;
      link_.raise_flag(link_.inbox(peer).flags[set][ticket_.number][rank()]);
      link_.await_flag(link_.inbox().flags[set][ticket_.number][peer], stage, peer);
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
  pull.begin([&] { pull.copy(pull.chunk(), p.operands.in_whole, pull.staged(pull.rank())); });
  pull.reduce(pull.chunk(), [&](uint32_t index, const Piece& sum) { store(p.operands.own, index, sum); });
  pull.return_inputs();
  pull.end();
}

// A rank's own share of its staging buffer holds its sums, since no peer needs its terms there.
SENNIT_COLLECTIVE(all_reduce_pull_two_shot, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  const Shard staged = pull.staged(pull.rank());
  pull.begin([&] {
    pull.for_each_peer([&](int peer) { pull.copy(pull.share(peer), p.operands.in_whole, staged); });
  });
  pull.reduce(pull.share(pull.rank()), [&](uint32_t index, const Piece& sum) {
    store(staged, index, sum);
    store(p.operands.own, index, sum);
  });
  pull.meet(Stage::kSecondShot);
  pull.for_each_peer([&](int peer) { pull.copy(pull.share(peer), pull.staged(peer), p.operands.own); });
  pull.end();
}

SENNIT_COLLECTIVE(reduce_scatter_pull, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  pull.begin([&] {
    pull.for_each_peer(
        [&](int peer) { pull.copy(pull.chunk(), p.operands.shard(peer), pull.staged(pull.rank(), peer)); });
  });
  pull.reduce(pull.chunk(), [&](uint32_t index, const Piece& sum) { store(p.operands.own, index, sum); });
  pull.return_inputs();
  pull.end();
}

SENNIT_COLLECTIVE(all_gather_pull, 3) {
  __shared__ const uint8_t* inputs[kMaxRanks];
  Pull pull(p, inputs);
  const Shard& own = p.operands.own;
  pull.begin([&] { pull.copy(pull.chunk(), own, Shard::dense(pull.staging(pull.rank()), own.bytes)); });
  if (const Shard to = p.operands.in_whole; to.data != own.data) pull.copy(pull.chunk(), own, to);
  pull.for_each_peer([&](int peer) {
    const Shard to = p.operands.shard(peer);
    pull.copy(pull.chunk(), Shard::dense(pull.input(peer), to.bytes), to);
  });
  pull.return_inputs();
  pull.end();
}

}  // namespace sennit::comm
