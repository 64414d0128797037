// The exchange of headers, by one warp. Lane 4r + i handles part i of rank r's header, which is two packets.
// Of a wave's 64 lanes the upper half has no rank, and need not exist.
#pragma once

#include "ops/comm/portable/link.cuh"

namespace sennit::comm {

class Handshake {
 public:
  SENNIT_DEVICE Handshake(Link& link, uint32_t skipped)
      : link_(link),
        c_(link.channel()),
        lane_(gpu::afresh(gpu::lane())),
        peer_(lane_ / kParts),
        part_(lane_ % kParts),
        skipped_(skipped) {}

  // For the block with the first ticket.
  SENNIT_DEVICE void announce() const {
    if (!has_peer()) return;
    const Part part = ours();
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i) link_.send(link_.inbox(peer_).headers[c_.rank][i * kParts + part_], part[i]);
  }

  // For every block. Breaks the link, in all lanes, unless each peer has made the same call.
  SENNIT_DEVICE void verify() {
    theirs_ = ours();
    bool waiting = has_peer();
    PeerWait wait;
    while (link_.healthy()) {
      if (waiting) {
        const Packet* at = &link_.inbox().headers[peer_][part_];
        const Packet seen[] = {Link::peek(at[0]), Link::peek(at[kParts])};
        waiting = !link_.arrived(seen[0]) || !link_.arrived(seen[1]);
        if (!waiting) theirs_ = {Link::open(seen[0]), Link::open(seen[1])};
      }
      const uint32_t missing = gpu::lanes_or(waiting ? 1U << peer_ : 0);
      if (missing == 0) return compare();
      link_.require(gpu::lanes_all(wait.keep_waiting({c_, Stage::kHeader, missing})));
    }
  }

  // After `verify`: finds each rank's input, given our own. Returns whether any is a registered buffer.
  SENNIT_DEVICE bool locate(const uint8_t* own, const uint8_t* (&inputs)[kMaxRanks]) {
    const auto source = bits_as<Source>(theirs_[1]);
    const bool mine = link_.healthy() && part_ == kSourcePart && peer_ < c_.world;
    bool found = true;
    if (mine && peer_ == c_.rank) {
      inputs[peer_] = own;
    } else if (mine && source.region == 0) {
      inputs[peer_] = c_.staging(peer_, link_.epoch());
    } else if (mine) {
      const Region region = c_.windows[c_.rank]->regions[peer_][source.region % kMaxRegions];
      inputs[peer_] = region.data + source.offset;
      found = region.id == source.region;
      if (!found) raise_fault(c_, Fault::kReleased, 1U << peer_);
    }
    link_.require(gpu::lanes_all(found));
    return gpu::lanes_any(mine && source.region != 0);
  }

  // A word that no call had touched for 2^32 epochs would pass for new. So now and then the first block
  // retags a few old ones, and covers both inboxes in 2^23 calls. The swap yields to a peer's store.
  SENNIT_DEVICE void retag_old_words() const {
    constexpr uint32_t kPeriod = 128;
    constexpr uint32_t kLines = sizeof(Inbox) / (kHeaderLanes * sizeof(uint64_t));
    constexpr uint32_t kOld = 1U << 30U;
    static_assert(sizeof(Inbox) % (kHeaderLanes * sizeof(uint64_t)) == 0 && kLines * kPeriod <= 1U << 23U);
    const uint32_t epoch = link_.epoch();
    if (epoch % kPeriod >= 2 || lane_ >= kHeaderLanes) return;
    uint64_t& word =
        reinterpret_cast<uint64_t*>(&link_.inbox())[epoch / kPeriod % kLines * kHeaderLanes + lane_];
    const uint64_t seen = gpu::load_system(word);
    if (epoch - static_cast<uint32_t>(seen >> 32U) > kOld)
      gpu::swap_if(word, seen, uint64_t{epoch - 2} << 32U);
  }

 private:
  using Part = gpu::Vector<Payload, 2>;

  static constexpr int kParts = sizeof(Header) / sizeof(Part);
  static constexpr int kSourcePart = sizeof(Signature) / sizeof(Part);  // its second half
  static constexpr int kSkippedPart = 1;
  static_assert(__builtin_offsetof(Signature, skipped) == kSkippedPart * sizeof(Part));
  static_assert(kParts * kMaxRanks == kHeaderLanes && kSourcePart == kParts - 1);

  SENNIT_DEVICE bool has_peer() const { return peer_ < c_.world && peer_ != c_.rank; }

  SENNIT_DEVICE Part ours() const {
    const Payload* frozen = reinterpret_cast<const Payload*>(&c_.header) + 2 * part_;
    return {Payload{part_ == kSkippedPart ? skipped_ : frozen[0][0], frozen[0][1]}, frozen[1]};
  }

  // Every rank sees every header, so a mismatch need not be passed on.
  SENNIT_DEVICE void compare() {
    const Part own = ours();
    const auto differs_in = [&](int i) { return bits_as<uint64_t>(theirs_[i]) != bits_as<uint64_t>(own[i]); };
    const bool differs = differs_in(0) || (part_ != kSourcePart && differs_in(1));
    const uint32_t others = gpu::lanes_or(differs ? 1U << peer_ : 0);
    if (others == 0) return;
    link_.require(false);
    const int first = gpu::lowest_bit(others);
    const uint32_t word = fault_word(Fault::kMismatch, 1U << first);
    if (!gpu::lanes_any(lane_ == 0 && gpu::set_if_zero(fault_cell(c_), word))) return;
    if (peer_ == first) {
      SENNIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        reinterpret_cast<Payload*>(&c_.report->ours)[2 * part_ + i] = own[i];
        reinterpret_cast<Payload*>(&c_.report->theirs)[2 * part_ + i] = theirs_[i];
      }
    }
    gpu::system_fence();
    gpu::sync_lanes();
    if (lane_ == 0) gpu::store_system(c_.report->fault, word);
  }

  Link& link_;
  const Channel& c_;
  int lane_;
  int peer_;
  int part_;
  uint32_t skipped_;
  Part theirs_;
};

}  // namespace sennit::comm
