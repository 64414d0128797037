// Either of the experts' products, for Hopper.
//
// Each launch releases the next only when the one before it has finished. So a product may read, ahead of its
// own wait, all that is two launches old: gate_up the ids and the weights, and down the sorted slots too.
#include "ops/moe/sm90/deliveries.cuh"
#include "ops/moe/sm90/h.cuh"
#include "ops/moe/sm90/params.h"

namespace sennit::moe::sm90 {

class ExpertsKernel {
 public:
  SENNIT_DEVICE explicit ExpertsKernel(const Arguments& a) : a_(a), p_(a.call.params) {}

  // gate_up counts a few ids again, so that the weights start to come while the sort still runs.
  SENNIT_DEVICE void count_rows(Shared& shared) const {
    if (!counts_ids()) {
      if (is_gate_up()) gpu::pdl_wait();
      return;
    }
    int groups[kCountedEach];
    load_groups<true>(p_, threadIdx.x, kThreads, groups);
    int32_t* counts = shared.first_rows + 1;
    SENNIT_NO_UNROLL
    for (int i = threadIdx.x; i <= p_.experts; i += kThreads)
      counts[i] = i == p_.experts ? p_.has_shared * p_.tokens : 0;
    __syncthreads();
    SENNIT_UNROLL
    for (const int group : groups) {
      if (group != kSkipped) atomicAdd(counts + group, 1);
    }
    __syncthreads();
  }

  SENNIT_DEVICE int rows_of(const Shared& shared, int group) const {
    if (counts_ids()) return shared.first_rows[group + 1];
    return group < p_.groups() ? __ldcg(p_.ends + group) - (group > 0 ? __ldcg(p_.ends + group - 1) : 0) : 0;
  }

  SENNIT_DEVICE int line_of(int row) const {
    return is_gate_up() ? a_.token_slots.into(p_.sorted[row]) : row;
  }

  SENNIT_DEVICE void copy_tags(const Tile& tile, int32_t* slots) const {
    if (is_gate_up()) return;
    SENNIT_NO_UNROLL
    for (int row = gpu::lane(); row < tile.rows; row += kLanes)
      gpu::copy_word_async(slots + row, p_.sorted + tile.first_row + row);
  }

  SENNIT_DEVICE void before_tile(int rows) const {
    if (p_.down_sums != 0 && (rows == 0 || !Deliveries::has_room(rows))) Deliveries::settle(p_);
  }

  SENNIT_DEVICE void write(const Tile& tile, const int32_t* slots, Epilogue& epilogue) const {
    if (is_gate_up()) return HWriter(p_, tile).write(epilogue);
    const uint32_t hidden = p_.hidden;
    const int left = tile.across * kSumColumns;
    epilogue.store_bf16(p_.results + left, hidden - left,
                        [&](int row) { return uint64_t{static_cast<uint32_t>(slots[row])} * hidden; });
    if (p_.down_sums != 0) Deliveries::note(tile, slots);
  }

 private:
  static constexpr int kCountedEach = 2;
  static constexpr int kMostCounted = kCountedEach * kThreads;

  SENNIT_DEVICE bool is_gate_up() const { return a_.call.layer == Layers::kGateUp; }

  SENNIT_DEVICE bool counts_ids() const { return is_gate_up() && p_.tokens * p_.top_k <= kMostCounted; }

  const Arguments& a_;
  const ExpertsParams& p_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) SENNIT_NAME(const __grid_constant__ Arguments a) {
  run_product(a.product, ExpertsKernel(a));
}

}  // namespace sennit::moe::sm90
