// How the portable boundary divides its work, and its launch arguments. boundary.cuh explains it.
#pragma once

#include "ops/mhc/params.h"

namespace sennit::mhc::portable {

inline constexpr int kThreads = 256;
inline constexpr int kBlocksPerSm = 2;  // so that one's waits hide behind the other's work
inline constexpr int kUsualStreams = 4;

inline constexpr int kTileTokens = 16;   // the lines of a matrix operand
inline constexpr int kStepBytes = 64;    // and the length of each
inline constexpr int kPanelBytes = 256;  // of a row: the columns whose weights fit in one block's registers
inline constexpr int kShares = 8;        // of a tile's products
inline constexpr int kMaxTiles = 3;      // in a group. With more, R would leave L2 before its collapse.
inline constexpr int kMaxRun = 8;        // the tokens that one task finishes
inline constexpr int kHeld = 4;          // the vectors of u that a thread holds
inline constexpr int kCounters = 256;

// Slices are added as a tree, in batches of this many.
inline constexpr int kBatchSlices = 32;

// Up to this many products in a sum, two bf16 terms of each weight are accurate enough. Beyond, it takes
// three.
inline constexpr int kMaxShortRow = 1 << 18;

// A token's sums are its products with the rows of fn, and then its squares.
SENNIT_INLINE constexpr int most_sums(int streams) { return streams * (streams + 2) + 1; }

inline constexpr int kGroupSums = kTileTokens * most_sums(kMaxStreams);
static_assert(kGroupSums >= kMaxTiles * kTileTokens * most_sums(kUsualStreams));

// Its share of the library's barrier state. Each launch leaves it at zero.
struct State {
  uint32_t ticket;
  alignas(128) uint32_t inputs;             // the finished tasks that make x, in a fused launch
  alignas(128) uint32_t slices[kCounters];  // the finished slices of every kCounters-th group
};

enum class Job : int32_t { kInput, kMix, kSinkhorn, kCollapse, kNone };

struct alignas(16) Task {
  Job job;
  uint32_t group;
  uint32_t index;  // a chunk of x, a slice, a run of the group's tokens, or how far it is past the end
  uint32_t ticket;
};

// One token's, on their way from its sums.
struct Mixes {
  alignas(16) float weights[kMaxStreams];  // the collapse's
  float warp_squares[kThreads / 32];
  float shares[kMaxStreams * kMaxStreams];
  struct {
    float sum, scale, base;
  } entries[most_sums(kMaxStreams)];
};

struct Mixing {
  alignas(16) float panel_sums[kGroupSums];  // [token][sum]
  union {
    float share_sums[kShares * kTileTokens * most_sums(kMaxStreams)];  // [share][token][sum]
    struct {
      float own_share_sums[kShares * kTileTokens * most_sums(kUsualStreams)];
      alignas(16) uint8_t rows[kUsualStreams][kTileTokens][kPanelBytes];
      float mixes[kMaxTiles * kTileTokens][kUsualStreams + 1]
                 [kUsualStreams];  // comb_mix transposed, then post_mix
    } usual;
  };
};

struct Shared {
  Task task;
  uint32_t timed_out;
  union {
    Mixing mixing;
    Mixes mixes[kMaxRun];
  };
};

// The order of a launch's tasks. A group's Sinkhorn and collapse come `lag` groups after its mixing.
struct Schedule {
  uint32_t blocks;
  uint32_t inputs;  // the tasks of a fused launch that make x, which come first
  uint32_t groups;
  uint32_t lag;        // from 1 to groups
  uint32_t slices;     // this and the next two count a group's tasks
  uint32_t sinkhorns;  // none, if those that collapse also run Sinkhorn
  uint32_t collapses;
  int32_t group_tokens;
  int32_t run_tokens;
  int32_t slice_panels;  // 1 or 2
  int32_t team_threads;  // a power of two, from 64

  [[nodiscard]] SENNIT_INLINE uint32_t tasks() const {
    return inputs + groups * (slices + sinkhorns + collapses);
  }

  [[nodiscard]] SENNIT_INLINE Task task(uint32_t ticket) const {
    if (ticket < inputs) return {Job::kInput, 0, ticket, ticket};
    if (ticket >= tasks()) return {Job::kNone, 0, ticket - tasks(), ticket};
    const uint32_t finishes = sinkhorns + collapses;
    const uint32_t middle = inputs + lag * slices;      // before it there is only mixing
    const uint32_t closing = tasks() - lag * finishes;  // and from here on none
    const bool opens = ticket < middle;
    const bool closes = ticket >= closing;
    const uint32_t period = (opens ? 0 : finishes) + (closes ? 0 : slices);
    const uint32_t place = ticket - (opens ? inputs : closes ? closing : middle);
    const uint32_t round = place / period + (closes ? groups - lag : 0);
    const uint32_t index = place % period;
    if (opens) return {Job::kMix, round, index, ticket};
    if (index < sinkhorns) return {Job::kSinkhorn, round, index, ticket};
    if (index < finishes) return {Job::kCollapse, round, index - sinkhorns, ticket};
    return {Job::kMix, round + lag, index - finishes, ticket};
  }
};

struct Arguments {
  Params call;
  float* sums;   // the workspace: [group][slice][token][sum]
  State* state;  // null for post, whose tasks need no order
  uint32_t* timeout_flag;
  uint64_t timeout_ns;
  Schedule schedule;
};

inline constexpr int kSumThreads = 128;
inline constexpr int kSumColumns = 8 * kSumThreads;

// The launch that turns terms into a plain x. A block takes kSumColumns of every `rows`-th token.
struct TermsSum {
  const uint16_t* values;  // bf16
  const float* shares;
  void* sums;
  int32_t tokens;
  int32_t hidden;
  int32_t terms;
  int32_t rows;
  Type type;  // of the sums
};

}  // namespace sennit::mhc::portable
