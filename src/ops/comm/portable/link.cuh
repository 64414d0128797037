// One call's view of its peers: packets, bounded waits and faults.
#pragma once

#include "gpu/peer.cuh"
#include "ops/comm/params.h"

namespace sennit::comm {

using Payload = gpu::Vector<uint32_t, 2>;

// A rank that waits at a later stage may be waiting for one that is itself kept waiting. It has a little
// more patience, so that the rank at fault is named first.
enum class Stage : uint32_t { kHeader, kFirstShot, kSecondShot };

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

// Bounds one wait. A prompt peer costs it no more than a count.
class Patience {
 public:
  // False once the communicator has failed, or the time is up and `missing` have been blamed.
  SENNIT_DEVICE bool lasts(const Channel& c, Stage stage, uint32_t missing) {
    constexpr uint32_t kPollsPerLook = 64;
    if (++polls_ % kPollsPerLook != 0) return true;
    if (gpu::load_system(fault_cell(c)) != 0) return false;
    const uint64_t now = gpu::nanoseconds();
    if (deadline_ == 0) deadline_ = now + c.timeout_ns + c.timeout_ns / 16 * static_cast<uint32_t>(stage);
    if (now < deadline_) return true;
    raise_fault(c, Fault::kTimeout, missing);
    return false;
  }

 private:
  uint32_t polls_ = 0;
  uint64_t deadline_ = 0;
};

// Once a wait has failed, a thread's link is broken: its later waits end at once, and it sends no more.
class Link {
 public:
  SENNIT_DEVICE Link(const Channel& channel, uint32_t epoch, bool healthy)
      : channel_(channel), epoch_(epoch), healthy_(healthy) {}

  [[nodiscard]] SENNIT_DEVICE const Channel& channel() const { return channel_; }
  [[nodiscard]] SENNIT_DEVICE int rank() const { return channel_.rank; }
  [[nodiscard]] SENNIT_DEVICE int world() const { return channel_.world; }
  [[nodiscard]] SENNIT_DEVICE uint32_t epoch() const { return epoch_; }
  [[nodiscard]] SENNIT_DEVICE bool healthy() const { return healthy_; }
  SENNIT_DEVICE void require(bool condition) { healthy_ &= condition; }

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
    Patience patience;
    while (healthy_ && !arrived(seen)) {
      seen = peek(at);
      require(patience.lasts(channel_, stage, 1U << sender));
    }
    return open(seen);
  }

  // Calls use(sender, payload) in rank order, for `own` and for data[sender * pitch + index] of each peer.
  // kBatch packets are in flight at a time, and all that are late are polled together.
  template <int kBatch, class Use>
  SENNIT_DEVICE void receive_all(uint32_t index, uint32_t pitch, const Payload& own, Use use) {
    const Packet* first = &inbox().data[index];
    SENNIT_NO_UNROLL
    for (int base = 0; base < world(); base += kBatch) {
      Packet packets[kBatch] = {};
      uint32_t missing = (((1U << world()) - 1) & ~(1U << rank())) >> base & ((1U << kBatch) - 1);
      Patience patience;
      while (healthy_ && missing != 0) {
        SENNIT_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if ((missing >> i & 1U) != 0) packets[i] = peek(first[(base + i) * pitch]);
        }
        SENNIT_UNROLL
        for (int i = 0; i < kBatch; ++i) missing &= ~(uint32_t{arrived(packets[i])} << i);
        if (missing != 0) require(patience.lasts(channel_, Stage::kFirstShot, missing << base));
      }
      SENNIT_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (base + i < world()) use(base + i, base + i == rank() ? own : open(packets[i]));
      }
    }
  }

 private:
  const Channel& channel_;
  uint32_t epoch_;
  bool healthy_;
};

}  // namespace sennit::comm
