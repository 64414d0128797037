// How the block that finishes a token of a sharded boundary gives its y to the peers. It waits for none of
// them.
//
// With a broken link it writes nothing: a peer that is very late may still be reading an earlier call's
// records.
#pragma once

#include "ops/comm/portable/records.cuh"

namespace sennit::comm {

class RecordWriter {
 public:
  // `token` counts this rank's own.
  SENNIT_DEVICE RecordWriter(const Records& r, const Link& link, uint32_t token)
      : r_(r),
        link_(link),
        token_(token),
        record_(r.staged != 0 ? static_cast<void*>(staged_record(r, link, link.rank(), token))
                              : packets_of_record(r, link, link.rank(), token)) {}

  // Call it first if the token may have been made from a spoilt sum, which must not reach a peer as a result.
  SENNIT_DEVICE void withhold_after_fault() {
    link_.require(gpu::load_system(fault_cell(link_.channel())) == 0);
  }

  // A record starts with y.
  SENNIT_DEVICE void put(uint32_t index, const Piece& piece) const {
    if (!link_.healthy()) return;
    if (r_.staged != 0) return gpu::store(static_cast<Piece*>(record_) + index, piece);
    send_piece(link_, static_cast<Packet*>(record_) + packet_of(index), piece);
  }

  // Eight values of y_fp8.
  SENNIT_DEVICE void put_fp8(uint32_t index, const Payload& values) const {
    put_half(2 * r_.sections[Records::kFp8].first + index, values);
  }
  SENNIT_DEVICE void put_scale(uint32_t group, uint32_t bits) const {
    put_half(2 * r_.sections[Records::kScales].first + group, {bits, 0});
  }

  // For the whole crew that has put the record.
  template <class Crew>
  SENNIT_DEVICE void finish() const {
    if (r_.staged == 0) return;
    Crew::sync();
    if (const uint32_t turn = Crew::worker(); turn < link_.world() - 1U)
      link_.raise_flag(flag_of_record(link_, link_.peer(turn), link_.rank(), token_));
    gpu::sync_lanes();
  }

 private:
  SENNIT_DEVICE void put_half(uint32_t index, const Payload& half) const {
    if (!link_.healthy()) return;
    if (r_.staged != 0) return gpu::store(static_cast<Payload*>(record_) + index, half);
    link_.send(static_cast<Packet*>(record_)[packet_of(index / 2, index % 2)], half);
  }

  const Records& r_;
  Link link_;
  uint32_t token_;
  void* record_;
};

}  // namespace sennit::comm
