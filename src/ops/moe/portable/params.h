// How the sort's blocks share their work.
#pragma once

#include "ops/moe/params.h"

namespace sennit::moe::portable {

inline constexpr int kThreads = 256;
inline constexpr int kBatchIds = 16 * kThreads;  // that a sorter loads at once

// A piece of a token is for whole warps.
inline constexpr int kPieceThreads = 64;
inline constexpr int kMostRuns = 4;  // of eight columns, that a thread has

// With few tokens the time is that of one thread's instructions, so each has one run.
SENNIT_INLINE bool has_few_tokens(const ExpertsParams& p) { return p.tokens <= 256; }

SENNIT_INLINE int pieces_of_token(const ExpertsParams& p) {
  return has_few_tokens(p) ? ceil_div(p.hidden, kPieceThreads * 8)
                           : ceil_div(p.hidden, kPieceThreads * 8 * kMostRuns);
}

SENNIT_INLINE int id_batches(const ExpertsParams& p) { return ceil_div(p.tokens * p.top_k, kBatchIds); }

SENNIT_INLINE int sorters(const ExpertsParams& p) {
  constexpr int kMost = 32;
  const int batches = id_batches(p);
  return batches < 1 ? 1 : batches < kMost ? batches : kMost;
}

SENNIT_INLINE int64_t sort_blocks(const ExpertsParams& p) {
  const int64_t pieces = int64_t{p.tokens} * pieces_of_token(p);
  return sorters(p) + ceil_div<int64_t>(pieces, kThreads / kPieceThreads);
}

}  // namespace sennit::moe::portable
