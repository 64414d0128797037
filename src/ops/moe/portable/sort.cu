// What comes before the products, on any GPU: the first blocks list each group's slots, and the others make
// the tokens ready. It sets all the state that the products read, so a replay finds nothing of the last run.
#include "gpu/pdl.cuh"
#include "gpu/scan.cuh"
#include "ops/moe/portable/params.h"
#include "ops/moe/tokens.cuh"

namespace sennit::moe::portable {

struct Counts {
  uint32_t next[grouped::sm90::kMostGroups +
                1];  // place in each group's list. At first, its ids before the range.
  uint32_t later[grouped::sm90::kMostGroups + 1];
};

// A sorter counts all ids, and lists a range of them. A group's come in any order, since a row's bits do not
// depend on its place.
class Sorter {
 public:
  SENNIT_DEVICE Sorter(const ExpertsParams& p, int index) : p_(p), index_(index), batches_(id_batches(p)) {
    const int each = ceil_div(batches_, sorters(p));
    first_ = min(index * each, batches_);
    end_ = min(first_ + each, batches_);
  }

  SENNIT_DEVICE void run(Counts& counts) const {
    uint32_t* next = counts.next;
    uint32_t* later = counts.later;
    SENNIT_NO_UNROLL
    for (int group = thread(); group <= p_.experts; group += kThreads) next[group] = later[group] = 0;
    const Divisor top_k = Divisor::of(p_.top_k);
    __syncthreads();
    gpu::pdl_sync_if_supported();
    for_each_id(0, batches_, [&](int batch, int, int group) {
      gpu::count_in_block((batch < first_ ? next : later)[group]);
    });
    __syncthreads();
    if (gpu::warp() == 0) {
      gpu::scan(
          p_.experts + 1, [&](int group) { return static_cast<int>(next[group] + later[group]); },
          [&](int group, int first, int end) {
            next[group] += first;
            if (index_ == 0 && group < p_.groups())
              p_.ends[group] = group < p_.experts ? end : end + p_.tokens;
          });
    }
    __syncthreads();
    for_each_id(first_, end_, [&](int, int id, int group) {
      p_.sorted[gpu::count_in_block(next[group])] = id + p_.has_shared * top_k.into(id);
    });
    if (p_.has_shared != 0) {
      SENNIT_NO_UNROLL
      for (int token = index_ * kThreads + thread(); token < p_.tokens; token += sorters(p_) * kThreads)
        p_.sorted[next[p_.experts] + token] = token * p_.token_slots() + p_.top_k;
    }
    if (index_ != 0 || p_.tickets == nullptr) return;
    SENNIT_NO_UNROLL
    for (int i = thread(); i < kTickets; i += kThreads) p_.tickets[i] = 0;
  }

 private:
  SENNIT_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }

  // Calls use(batch, the id's index, its group) for this thread's ids that are not skipped.
  template <class Use>
  SENNIT_DEVICE void for_each_id(int first, int end, Use use) const {
    const int ids = p_.tokens * p_.top_k;
    if (ids <= kThreads) return for_each_id<1>(first, end, use);
    if (ids <= 4 * kThreads) return for_each_id<4>(first, end, use);
    for_each_id<kBatchIds / kThreads>(first, end, use);
  }

  // A thread has kEach ids of a batch, or of the only one if that is short.
  template <int kEach, class Use>
  SENNIT_DEVICE void for_each_id(int first, int end, Use use) const {
    SENNIT_NO_UNROLL
    for (int batch = first; batch < end; ++batch) {
      const int own = batch * kBatchIds + thread();
      int groups[kEach];
      load_groups<false>(p_, own, kThreads, groups);
      SENNIT_UNROLL
      for (int i = 0; i < kEach; ++i) {
        if (groups[i] != kSkipped) use(batch, own + i * kThreads, groups[i]);
      }
    }
  }

  const ExpertsParams& p_;
  int index_;
  int batches_;
  int first_;  // batch
  int end_;
};

// Some columns of a token, for kPieceThreads threads.
template <int kRuns>
class Piece {
 public:
  SENNIT_DEVICE Piece(const ExpertsParams& p, int token, int index)
      : p_(p), token_(token), first_(int64_t{token} * p.hidden), left_(index * kColumns) {}

  // Few tokens are loaded before it is known whether they are live. A trip later they would queue behind
  // weights.
  SENNIT_DEVICE void run() const {
    const int64_t id = gpu::lane() < p_.top_k ? p_.ids.at(token_ * p_.top_k + gpu::lane()) : -1;
    const bool copies_share = p_.term_shares != nullptr && left_ == 0 && thread() < p_.token_slots();
    const float share = copies_share ? p_.share_at(token_, thread()) : 0;
    const auto find_places = [&] {
      return gpu::lanes_voting(p_.group_of(id) != kSkipped) | uint64_t(p_.has_shared) << p_.top_k;
    };
    uint2 bytes[kRuns]{};
    if (kRuns == 1 || find_places() != 0) to_fp8(bytes);
    const uint64_t places = find_places();
    if (copies_share)
      p_.term_shares[token_ * p_.token_slots() + thread()] = (places >> thread() & 1U) != 0 ? share : 0;
    if (const int own = left_ / kSumColumns + thread();
        thread() < kColumns / kSumColumns && own * kSumColumns < p_.hidden)
      p_.arrivals[int64_t{token_} * ceil_div(p_.hidden, kSumColumns) + own] = arrivals_for(places);
    SENNIT_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const bool exists = column(i) < p_.hidden;
      if (places == 0) {  // no product will write this token's output
        if (exists && p_.out != nullptr) gpu::store_run(p_.out, p_.out_type, first_ + column(i), Run{});
        continue;
      }
      if (p_.cast_x.q != nullptr && exists) store_bytes(p_.cast_x.q + first_, column(i), bytes[i], false);
      if (p_.interleaved_x != nullptr && column(i) < p_.interleaved_bytes())
        store_bytes(p_.interleaved_x + int64_t{token_} * p_.interleaved_bytes(), column(i), bytes[i], true);
    }
  }

 private:
  static constexpr int kColumns = kPieceThreads * kRuns * kRun;

  SENNIT_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kPieceThreads); }
  SENNIT_DEVICE int column(int i) const { return left_ + (i * kPieceThreads + thread()) * kRun; }

  // Those past the end stay zero.
  SENNIT_DEVICE void to_fp8(uint2 (&bytes)[kRuns]) const {
    if (p_.cast_x.x != nullptr) {
      Run runs[kRuns];
      gpu::load_runs(
          p_.cast_x.x, p_.cast_x.type, [&](int i) { return first_ + min(column(i), p_.hidden - kRun); },
          runs);
      SENNIT_UNROLL
      for (int i = 0; i < kRuns; ++i)
        bytes[i] = cast_run(p_.cast_x, token_, column(i), runs[i], column(i) < p_.hidden);
    } else if (p_.interleaved_x != nullptr) {
      SENNIT_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        if (column(i) < p_.hidden) bytes[i] = *reinterpret_cast<const uint2*>(p_.x.line(token_) + column(i));
      }
    }
  }

  const ExpertsParams& p_;
  int token_;
  int64_t first_;
  int left_;
};

template <int kRuns>
SENNIT_DEVICE void prepare_pieces(const ExpertsParams& p, int block) {
  const uint32_t pieces = pieces_of_token(p);
  const uint32_t piece = block * (kThreads / kPieceThreads) + threadIdx.x / kPieceThreads;
  const int token = static_cast<int>(piece / pieces);
  const Piece<kRuns> own(p, token, static_cast<int>(piece - token * pieces));
  gpu::pdl_sync_if_supported();
  if (token < p.tokens) own.run();
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_portable_sort(const __grid_constant__ ExpertsParams given) {
  __shared__ Counts counts;
  const ExpertsParams& p = gpu::in_place(given);
  const int block = static_cast<int>(blockIdx.x);
  if (const int later = block - sorters(p); later >= 0)
    return has_few_tokens(p) ? prepare_pieces<1>(p, later) : prepare_pieces<kMostRuns>(p, later);
  Sorter(p, block).run(counts);
}

}  // namespace sennit::moe::portable
