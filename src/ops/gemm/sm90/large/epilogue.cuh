// From the large GEMM's sums to its output. Each warp works alone, through its own slots.
#pragma once

#include "ops/gemm/sm90/large/mainloop.cuh"

namespace sennit::gemm::sm90::large {

class Epilogue {
 public:
  SENNIT_DEVICE Epilogue(const Arguments& a, Shared& shared, int warp)
      : a_(a), shared_(shared), warp_(warp), writer_(a.product.call) {}

  // 16-bit output with nothing else to do goes to the slots, and drains from there by TMA. The larger tiles
  // leave that to `stage` and `drain`, which run while the tensor cores work on the next tile.
  SENNIT_DEVICE void write(Tile tile, Sums& sums) {
    if (needs_terms(a_.product.call)) apply_terms(sums);
    if (a_.store_by_tma == 0) return store_by_lanes(tile, sums);
    SENNIT_NO_UNROLL
    while (!kOverlaps && drained_ < kSlots) drain();
    tile_ = tile;
    is_behind_ = true;
    if constexpr (kOverlaps) catch_up(sums);
  }

  SENNIT_DEVICE void stage(const Sums& sums, int wave) {
    if (!is_behind_) return;
    if (wave == 0) reclaim_slots();
    fill_slots<kAcross>(sums, wave * kAcross);
    if (wave == kWaves - 1) is_behind_ = false;
  }

  // One slot. All at once they would hold up the loads, which pass through the same queue.
  SENNIT_DEVICE void drain() {
    if (kOverlaps || drained_ == kSlots) return;
    store_slot(drained_++);
  }

  SENNIT_DEVICE void finish(const Sums& sums) {
    if (!kOverlaps && is_behind_) catch_up(sums);
    writer_.publish_amax();
    if (gpu::elect_one()) gpu::wait_for_tile_stores();
  }

 private:
  static constexpr int kAcross = kWeights / kPiece;
  static constexpr int kSlots = kWaves * kAcross;

  // What is made from it is not kept through a tile. The mask tells the compiler its range.
  SENNIT_DEVICE static int fresh_lane() { return gpu::afresh(gpu::lane()) & (kLanes - 1); }

  SENNIT_DEVICE void reclaim_slots() {
    if (gpu::elect_one()) gpu::wait_for_tile_stores();
    __syncwarp();
    drained_ = 0;
  }

  SENNIT_DEVICE void store_slot(int slot) const {
    gpu::fence_for_tma();
    __syncwarp();
    if (gpu::elect_one()) {
      const gpu::Coordinates at(tile_.weight + slot % kAcross * kPiece,
                                tile_.token + slot / kAcross * kWaveRows + warp_ * 16, tile_.batch);
      gpu::store_tile(a_.out, at, shared_.slots[warp_][slot]);
    }
    __syncwarp();
  }

  SENNIT_DEVICE void catch_up(const Sums& sums) {
    reclaim_slots();
    SENNIT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      fill_slots<1>(sums, slot);
      store_slot(slot);
    }
    drained_ = kSlots;
  }

  template <int kCount>
  SENNIT_DEVICE void fill_slots(const Sums& sums, int first) const {
    if (a_.product.call.out_type == Type::kBFloat16) return fill_slots<kCount, gpu::pack_bf16>(sums, first);
    fill_slots<kCount, gpu::pack_fp16>(sums, first);
  }

  SENNIT_DEVICE void apply_terms(Sums& sums) {
    const Terms& terms = shared_.terms[terms_ring_.index];
    terms_pipeline(shared_).wait(terms_ring_);
    bool puts_off = false;
    for_each_value(terms, sums, [&](float, float scale, float2) { puts_off |= RowScale(scale).later != 1; });
    if (gpu::lanes_any(puts_off)) {
      for_each_value(terms, sums, [](float& sum, float scale, float2 weight) {
        sum = RowScale(scale).apply(sum, weight.x, weight.y);
      });
    } else {  // the same bits, with a product fewer
      for_each_value(terms, sums, [](float& sum, float scale, float2 weight) {
        sum = fmaf(sum * scale, weight.x, weight.y);
      });
    }
    terms_pipeline(shared_).release(terms_ring_.index);
    terms_ring_.advance();
  }

  // Calls use(sum, its token's scale, its weight's terms).
  template <class Use>
  SENNIT_DEVICE void for_each_value(const Terms& terms, Sums& sums, Use use) const {
    const int lane = fresh_lane();
    SENNIT_UNROLL
    for (int i = 0; i < kValues; ++i) {
      SENNIT_UNROLL
      for (int wave = 0; wave < kWaves; ++wave) {
        const int row = row_of(warp_, wave, i, lane);
        use(sums[wave][i], terms.token_scales[row], terms.weights[column_of(i, lane)]);
      }
    }
  }

  template <int kCount, uint32_t (*kPack)(float, float)>
  SENNIT_DEVICE void fill_slots(const Sums& sums, int first) const {
    const int row = gpu::lane() % 16;
    SENNIT_UNROLL
    for (int slot = first; slot < first + kCount; ++slot) {
      SENNIT_UNROLL
      for (int i = 0; i < kPiece / 16; ++i) {
        const float* v = &sums[slot / kAcross][slot % kAcross * kPiece / 2 + i * 8];
        const int unit = (2 * i + gpu::lane() / 16) ^ (kPiece == 64 ? row % 8 : 0);  // the 128-byte swizzle
        gpu::store_matrices(shared_.slots[warp_][slot] + row * kPiece * 2 + unit * 16,
                            {kPack(v[0], v[1]), kPack(v[2], v[3]), kPack(v[4], v[5]), kPack(v[6], v[7])});
      }
    }
  }

  // Everything else. 32 columns at a time turn in a slot, so that each lane gets four neighbours
  // in a row of the output.
  SENNIT_DEVICE void store_by_lanes(Tile tile, const Sums& sums) {
    constexpr int kColumns = 32;
    constexpr int kQuadsPerToken = kColumns / 4;
    const auto quad_index = [](int token, int quad) {
      return token * kQuadsPerToken + (quad ^ token % kQuadsPerToken);
    };
    const int lane = fresh_lane();
    float* slot = reinterpret_cast<float*>(shared_.slots[warp_][0]);
    SENNIT_UNROLL
    for (int first = 0; first < kWaves * kValues; first += kColumns / 2) {
      __syncwarp();
      SENNIT_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) {
        const int token = row_of(0, 0, i, lane);
        const int weight = column_of(i, lane);
        slot[quad_index(token, weight / 4) * 4 + weight % 4] = sums[first / kValues][first % kValues + i];
      }
      __syncwarp();
      const uint32_t row = first / kValues * kWaveRows + warp_ * 16;
      const uint32_t column = first % kValues * 2;
      SENNIT_NO_UNROLL
      for (int i = lane; i < 16 * kColumns / 4; i += kLanes) {
        const int token = i / kQuadsPerToken;
        const int quad = i % kQuadsPerToken;
        TileLines{a_.product, tile}.store(writer_, row + token, column + quad * 4,
                                          reinterpret_cast<const float4*>(slot)[quad_index(token, quad)]);
      }
    }
  }

  const Arguments& a_;
  Shared& shared_;
  int warp_;
  ResultWriter writer_;
  gpu::RingCursor<2> terms_ring_;
  Tile tile_;
  bool is_behind_ = false;  // whether the sums of tile_ are still to be staged
  int drained_ = kSlots;
};

}  // namespace sennit::gemm::sm90::large
