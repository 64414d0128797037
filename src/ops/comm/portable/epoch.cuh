// How a block learns the epoch and claims its work, in one trip to L2.
//
// Tickets go out in order and a chunk depends only on the peers' same or earlier chunks, so the lowest
// unfinished chunk can always finish, however few blocks are resident on any rank. The epoch lives in the
// same word, so a replayed launch is a fresh call. The word also exposes two launches that overlap.
#pragma once

#include "ops/comm/portable/link.cuh"

namespace sennit::comm {

struct Ticket {
  uint32_t number;
  uint32_t epoch;
  uint32_t skipped;  // from `enter` alone
  bool healthy;
};

// From the low bits: tickets drawn, blocks inside, the last epoch, and the sum of the drawers' nonces.
class TicketCounter {
 public:
  // The launch draws `tickets` in all, fewer than 1024.
  SENNIT_DEVICE TicketCounter(const Channel& channel, uint32_t tickets)
      : channel_(channel), tickets_(tickets) {}

  // One thread of each block enters once, may draw again, and leaves when the block has read all it will.
  SENNIT_DEVICE Ticket enter() const {
    return pass(uint64_t{1} << kInside, static_cast<uint32_t>(gpu::load_system(window().skipped)));
  }
  SENNIT_DEVICE Ticket draw() const { return pass(0, 0); }
  SENNIT_DEVICE static void leave(const Channel& c) {
    gpu::add(c.windows[c.rank]->tickets, -(uint64_t{1} << kInside));
  }

 private:
  static constexpr uint32_t kInside = 10;
  static constexpr uint32_t kEpoch = 20;
  static constexpr uint32_t kNonces = 52;
  static constexpr uint32_t kCountMask = (1U << kInside) - 1;
  static_assert(kMaxChunks <= kCountMask);

  SENNIT_DEVICE Window& window() const { return *channel_.windows[channel_.rank]; }
  SENNIT_DEVICE uint64_t& word() const { return window().tickets; }

  SENNIT_DEVICE Ticket pass(uint64_t entry, uint32_t skipped) const {
    const uint64_t step = (uint64_t{channel_.nonce} << kNonces) + 1;
    const uint32_t fault = gpu::load_system(fault_cell(channel_));
    const uint64_t before = gpu::fetch_add(word(), step + entry);
    const uint32_t ticket = before & kCountMask;
    const auto last_epoch = static_cast<uint32_t>(before >> kEpoch);
    const uint32_t epoch = last_epoch + 1;
    if (ticket == tickets_ - 1) {
      gpu::add(word(), ((uint64_t{epoch} - last_epoch) << kEpoch) - tickets_ * step);
    }
    const bool alone = ticket < tickets_ && before >> kNonces == ticket * step >> kNonces &&
                       (ticket != 0 || (before >> kInside & kCountMask) == 0);
    if (!alone) raise_fault(channel_, Fault::kOverlap, 1U << channel_.rank);
    return {ticket, epoch, skipped, alone && fault == 0};
  }

  const Channel& channel_;
  uint32_t tickets_;
};

}  // namespace sennit::comm
