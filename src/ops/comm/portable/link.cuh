// One call's view of its peers: packets, bounded waits and faults.
#pragma once

#include "gpu/peer.cuh"
#include "gpu/wait.cuh"
#include "ops/comm/params.h"

namespace sennit::comm {

using Payload = gpu::Vector<uint32_t, 2>;

// A rank that waits at a later stage may be waiting for one that is itself kept waiting. It waits a
// little longer, so that the rank at fault is named first.
enum class Stage : uint32_t { kHeader, kFirstShot, kSecondShot, kGather };

SENNIT_DEVICE uint32_t& fault_cell(const Channel& c) { return c.windows[c.rank]->fault; }

// Records a fault that peers cannot see for themselves, here and with them.
SENNIT_DEVICE void raise_fault(const Channel& c, Fault fault, uint32_t rank_mask) {
  const uint32_t word = fault_word(fault, rank_mask);
  if (gpu::set_if_zero(fault_cell(c), word)) {
    SENNIT_NO_UNROLL
    for (int peer = 0; peer < c.world; ++peer) gpu::store_system(c.windows[peer]->fault, word);
  }
}

// Tells the host. A mismatch is reported, with its details, by the warp that found it.
SENNIT_DEVICE void report_fault(const Channel& c) {
  const uint32_t word = gpu::load_system(fault_cell(c));
  if (word != 0 && fault_of(word) != Fault::kMismatch) gpu::store_system(c.report->fault, word);
}

// A wait for the ranks in `missing` ends once the communicator has failed, or the time is up and they have
// been blamed.
struct PeerLimit : gpu::WaitLimit {
  using Timer = gpu::Deadline;

  const Channel& c;
  Stage stage;
  uint32_t missing;

  SENNIT_DEVICE PeerLimit(const Channel& c, Stage stage, uint32_t missing)
      : c(c), stage(stage), missing(missing) {}

  SENNIT_DEVICE bool cancelled() const { return gpu::load_system(fault_cell(c)) != 0; }
  SENNIT_DEVICE uint64_t deadline(uint64_t now) const {
    return now + c.timeout_ns + c.timeout_ns / 16 * static_cast<uint32_t>(stage);
  }
  SENNIT_DEVICE void report() const { raise_fault(c, Fault::kTimeout, missing); }
};

using PeerWait = gpu::BoundedWait<PeerLimit>;

// Once a wait has failed, a thread's link is broken: its later waits end at once, and it sends no more.
class Link {
 public:
  SENNIT_DEVICE Link(const Channel& channel, uint32_t epoch, bool healthy)
      : channel_(channel), epoch_(epoch), healthy_(healthy) {}

  [[nodiscard]] SENNIT_DEVICE const Channel& channel() const { return channel_; }
  [[nodiscard]] SENNIT_DEVICE int rank() const { return channel_.rank; }
  [[nodiscard]] SENNIT_DEVICE int world() const { return channel_.world; }
  [[nodiscard]] SENNIT_DEVICE uint32_t everyone() const { return (1U << world()) - 1; }
  [[nodiscard]] SENNIT_DEVICE uint32_t epoch() const { return epoch_; }
  [[nodiscard]] SENNIT_DEVICE bool healthy() const { return healthy_; }
  SENNIT_DEVICE void require(bool condition) { healthy_ &= condition; }

  // From 0 to world - 2. Each rank starts with a different peer, which spreads the traffic over the links.
  [[nodiscard]] SENNIT_DEVICE int peer(uint32_t turn) const {
    const int next = rank() + 1 + static_cast<int>(turn);
    return next < world() ? next : next - world();
  }

  [[nodiscard]] SENNIT_DEVICE Inbox& inbox(int owner) const {
    return channel_.windows[owner]->inboxes[epoch_ % 2];
  }
  [[nodiscard]] SENNIT_DEVICE Inbox& inbox() const { return inbox(rank()); }

  SENNIT_DEVICE void send(Packet& to, const Payload& payload) const {
    const uint64_t tag = uint64_t{epoch_} << 32U;
    if (healthy_) gpu::store_system(to.words, tag | payload[0], tag | payload[1]);
  }

  SENNIT_DEVICE static Packet peek(const Packet& at) {
    Packet packet;
    gpu::load_system(at.words, packet.words[0], packet.words[1]);
    return packet;
  }

  [[nodiscard]] SENNIT_DEVICE bool arrived(const Packet& packet) const {
    return static_cast<uint32_t>(packet.words[0] >> 32U) == epoch_ &&
           static_cast<uint32_t>(packet.words[1] >> 32U) == epoch_;
  }

  SENNIT_DEVICE static Payload open(const Packet& packet) {
    return {static_cast<uint32_t>(packet.words[0]), static_cast<uint32_t>(packet.words[1])};
  }

  // `seen` is an earlier peek at the same place.
  SENNIT_DEVICE Payload receive(const Packet& at, Packet seen, Stage stage, int sender) {
    PeerWait wait;
    while (healthy_ && !arrived(seen)) {
      seen = peek(at);
      require(wait.keep_waiting({channel_, stage, 1U << sender}));
    }
    return open(seen);
  }

  // What the sender wrote before its flag is visible to the thread that has awaited that.
  SENNIT_DEVICE void raise_flag(Packet& flag) const {
    gpu::system_fence();
    send(flag, {});
  }
  SENNIT_DEVICE void await_flag(const Packet& flag, Stage stage, int sender) {
    receive(flag, peek(flag), stage, sender);
    gpu::system_acquire_fence();
  }

  // Calls use(sender, payload) in rank order, for `own` and for data[sender * pitch + index] of each peer, if
  // they are among `senders`. kBatch packets are in flight at a time, and all that are late are polled
  // together.
  template <int kBatch, class Use>
  SENNIT_DEVICE void receive_all(uint32_t senders, uint32_t index, uint32_t pitch, const Payload& own,
                                 Use use) {
    const Packet* first = &inbox().data[index];
    SENNIT_NO_UNROLL
    for (int base = 0; base < world(); base += kBatch) {
      Packet packets[kBatch] = {};
      uint32_t missing = (senders & ~(1U << rank())) >> base & ((1U << kBatch) - 1);
      PeerWait wait;
      while (healthy_ && missing != 0) {
        SENNIT_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if ((missing >> i & 1U) != 0) packets[i] = peek(first[(base + i) * pitch]);
        }
        SENNIT_UNROLL
        for (int i = 0; i < kBatch; ++i) missing &= ~(uint32_t{arrived(packets[i])} << i);
        if (missing != 0) require(wait.keep_waiting({channel_, Stage::kFirstShot, missing << base}));
      }
      SENNIT_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (base + i < world() && (senders >> (base + i) & 1U) != 0)
          use(base + i, base + i == rank() ? own : open(packets[i]));
      }
    }
  }

 private:
  const Channel& channel_;
  uint32_t epoch_;
  bool healthy_;
};

}  // namespace sennit::comm
