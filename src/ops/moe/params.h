// A checked call of the experts, as every back end receives it, and the arithmetic that they share.
//
// A token has a slot for each of its ids, and one more for a shared expert. A group is an expert that this
// rank holds, and the shared one comes last.
#pragma once

#include "ops/common/ids.h"
#include "ops/grouped/sm90/params.h"
#include "ops/quantize/params.h"

namespace sennit::moe {

using grouped::Operand;

// Experts of one width and format.
struct Weights {
  Operand gate_up;
  Operand down;
  int32_t width;
};

inline constexpr int kMostSize = 1 << 20;  // of H and W, so that no workspace's size overflows
inline constexpr int kSkipped = -1;        // as a group
inline constexpr int kSumColumns = 256;    // of a token, that share a count of arrivals
inline constexpr int kTickets = 2 * grouped::sm90::kMostParts;

// With more, the blocks that end last would have too many sums to do, and a launch of its own is faster.
inline constexpr int kMostTokensSummedInDown = 64;

struct ExpertsParams {
  quantize::QuantizeParams cast_x;  // its x is null if the call's is cast already
  quantize::QuantizeParams cast_h;  // a row for each sorted slot, of whole steps for any expert. It has no x.
  Operand x;                        // what those two write
  Operand h;
  Weights routed;
  Weights shared;
  Ids ids;
  const float* shares;
  void* out;           // null if the caller takes the terms, which are `results` and
  float* term_shares;  // these

  // In the workspace.
  int32_t* sorted;     // the slots that are not skipped, by group
  int32_t* ends;       // of each group in `sorted`
  uint64_t* arrivals;  // [tokens, hidden / kSumColumns]: see arrivals_for
  uint16_t* results;   // [slots, hidden] bf16. Terms are the caller's instead.

  // Likewise, for Hopper's product, and else null.
  uint8_t* interleaved_x;  // [tokens, interleaved_bytes], if a gate_up is MXFP4
  float* partials;
  uint32_t* tickets;  // half for each product

  int32_t tokens;
  int32_t hidden;
  int32_t top_k;
  int32_t experts;
  int32_t has_shared;
  int32_t first_expert;
  int32_t batch_invariant;
  int32_t down_sums;  // whether `down` adds up each token's results
  float limit;
  Type out_type;

  [[nodiscard]] SENNIT_INLINE int groups() const { return experts + has_shared; }
  [[nodiscard]] SENNIT_INLINE int token_slots() const { return top_k + has_shared; }
  [[nodiscard]] SENNIT_INLINE int slots() const { return tokens * token_slots(); }

  [[nodiscard]] SENNIT_INLINE int interleaved_bytes() const { return round_up(hidden, kScaleBlock); }

  [[nodiscard]] SENNIT_INLINE bool has_sum_launch() const { return out != nullptr && down_sums == 0; }

  // An expert has more rows than there are tokens only if ids repeat.
  [[nodiscard]] SENNIT_INLINE int split_rows() const {
    return tokens < grouped::sm90::kMostSplitRows ? round_up(tokens, 8) : grouped::sm90::kMostSplitRows;
  }

  [[nodiscard]] SENNIT_INLINE int group_of(int64_t id) const {
    return id >= first_expert && id - first_expert < experts ? static_cast<int>(id - first_expert) : kSkipped;
  }

  // `place` is among the token's slots.
  [[nodiscard]] SENNIT_INLINE int group_at(int token, int place) const {
    return place == top_k ? experts : group_of(ids.at(token * top_k + place));
  }

  [[nodiscard]] SENNIT_INLINE float share_at(int token, int place) const {
    return place == top_k ? 1 : shares[token * top_k + place];
  }

  [[nodiscard]] SENNIT_INLINE const Weights& weights_of(int group) const {
    return group < experts ? routed : shared;
  }
  [[nodiscard]] SENNIT_INLINE int index_of(int group) const { return group < experts ? group : 0; }
};

enum class Layers : int32_t { kGateUp, kDown };

// One kernel serves both products.
struct ProductCall {
  ExpertsParams params;
  Layers layer;
};

// The comparisons keep a NaN, which fminf would drop.
SENNIT_INLINE float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1 + __builtin_expf(-gate)) * up;
}

}  // namespace sennit::moe
