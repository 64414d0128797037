// Either of the experts' products, for Hopper.
//
// Each launch releases the next only when the one before it has finished. So a product may read, ahead of its
// own wait, all that is two launches old: gate_up the ids and the weights, and down the sorted slots too.
#include "ops/moe/sm90/deliveries.cuh"
#include "ops/moe/sm90/params.h"

namespace sennit::moe::sm90 {

// swiglu, within a few units in the last place. These instructions keep a NaN.
SENNIT_DEVICE float quick_swiglu(float gate, float up, float limit) {
  constexpr float kLog2E = 1.44269504F;
  float power;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -kLog2E));
  return gate * gpu::reciprocal(1 + power) * up;
}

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
    return is_gate_up() ? static_cast<uint32_t>(p_.sorted[row]) / p_.token_slots() : row;
  }

  SENNIT_DEVICE void copy_tags(const Tile& tile, int32_t* slots) const {
    if (is_gate_up()) return;
    SENNIT_NO_UNROLL
    for (int row = gpu::lane(); row < tile.rows; row += kLanes)
      gpu::copy_word_async(slots + row, p_.sorted + tile.first_row + row);
  }

  SENNIT_DEVICE void write(const Tile& tile, const int32_t* slots, Epilogue& epilogue) const {
    if (is_gate_up()) return write_h(tile, epilogue);
    const uint32_t hidden = p_.hidden;
    const int left = tile.across * kSumColumns;
    epilogue.store_bf16(p_.results + left, hidden - left,
                        [&](int row) { return uint64_t{static_cast<uint32_t>(slots[row])} * hidden; });
    if (p_.down_sums()) Deliveries::note(p_, tile, slots);
  }

  SENNIT_DEVICE void finish() { Deliveries::settle(p_); }

 private:
  static constexpr int kCountedEach = 2;
  static constexpr int kMostCounted = kCountedEach * kThreads;

  SENNIT_DEVICE bool is_gate_up() const { return a_.call.layer == Layers::kGateUp; }

  SENNIT_DEVICE bool counts_ids() const { return is_gate_up() && p_.tokens * p_.top_k <= kMostCounted; }

  // The tensor cores rest meanwhile, so this has no branch and no exact division. Columns past the width get
  // zeros.
  SENNIT_DEVICE void write_h(const Tile& tile, Epilogue& epilogue) const {
    const quantize::QuantizeParams& cast = p_.cast_h;
    const bool is_shared = tile.layer != 0;
    const bool interleaves = (is_shared ? p_.shared.down.type : p_.routed.down.type) == Type::kE2m1Pair;
    const int count = tile.rows;
    const uint32_t column = tile.across * kBox + Epilogue::weight();
    const bool exists = column < (is_shared ? p_.shared.width : p_.routed.width);
    const uint32_t side_log2 = p_.h.format.block.depth_log2;
    const bool stores_scale = column % (1U << side_log2) == 0;
    float* scales = reinterpret_cast<float*>(cast.scale.at(tile.first_row, column >> side_log2));
    uint8_t* bytes = cast.q + tile.first_row * cast.columns;
    epilogue.for_each_pair_of_runs([&](const auto& rows, const auto& gates, const auto& ups) {
      Run h[Epilogue::kPairsAtOnce];
      float scale[Epilogue::kPairsAtOnce];
      SENNIT_UNROLL
      for (int i = 0; i < Epilogue::kPairsAtOnce; ++i) {
        SENNIT_UNROLL
        for (int j = 0; j < kRun; ++j)
          h[i].values[j] = exists ? quick_swiglu(gates[i].values[j], ups[i].values[j], p_.limit) : 0;
      }
      SENNIT_UNROLL
      for (int i = 0; i < Epilogue::kPairsAtOnce; ++i) {
        scale[i] = fmaxf(group_amax(cast, h[i]), kSmallestAmax) * (1 / fp8_largest(Type::kE4m3));
        if (cast.power_of_two != 0) scale[i] = ue8m0_value(ue8m0_ceil(scale[i]));
      }
      SENNIT_UNROLL
      for (int i = 0; i < Epilogue::kPairsAtOnce; ++i) {
        const uint2 own = scaled_bytes(h[i], gpu::reciprocal(scale[i]));
        if (rows[i] >= count) continue;
        if (stores_scale) scales[rows[i]] = scale[i];
        store_bytes(bytes + rows[i] * static_cast<int>(cast.columns), column, own, interleaves);
      }
    });
  }

  const Arguments& a_;
  const ExpertsParams& p_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) SENNIT_NAME(const __grid_constant__ Arguments a) {
  run_product(a.product, ExpertsKernel(a));
}

}  // namespace sennit::moe::sm90
