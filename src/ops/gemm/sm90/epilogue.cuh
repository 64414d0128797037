// From the Hopper GEMM's sums to its output. Each warp works alone, through its own slots.
#pragma once

#include "ops/gemm/sm90/mainloop.cuh"
#include "ops/gemm/values.cuh"

namespace sennit::gemm::sm90 {

class Epilogue {
 public:
  SENNIT_DEVICE Epilogue(const Arguments& a, Shared& shared, int warp)
      : a_(a), shared_(shared), warp_(warp), writer_(a.call) {}

  // A block's own scales have gone into its sums already.
  SENNIT_DEVICE static bool needs_terms(const ProductParams& p) {
    return p.recipe != Recipe::kBlock || p.bias != nullptr;
  }

  SENNIT_DEVICE void write(Tile tile, Sums& sums) {
    if (needs_terms(a_.call)) apply_terms(sums);
    if constexpr (!kSwapped) {
      if (a_.store_by_tma != 0 && a_.call.out_type == Type::kBFloat16)
        return store_by_tma<gpu::pack_bf16>(tile, sums);
      if (a_.store_by_tma != 0) return store_by_tma<gpu::pack_fp16>(tile, sums);
    }
    store_by_lanes(tile, sums);
  }

  SENNIT_DEVICE void finish() const {
    writer_.publish_amax();
    if (!kSwapped && gpu::elect_one()) gpu::wait_for_tile_stores<0>();
  }

 private:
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
    SENNIT_UNROLL
    for (int i = 0; i < kValues; ++i) {
      SENNIT_UNROLL
      for (int wave = 0; wave < kWaves; ++wave) {
        const int row = row_of(warp_, wave, i);
        use(sums[wave][i], terms.token_scales[kSwapped ? column_of(i) : row],
            terms.weights[kSwapped ? row : column_of(i)]);
      }
    }
  }

  // 16-bit output with nothing else to do: the stores drain while the next tile is multiplied.
  template <uint32_t (*kPack)(float, float)>
  SENNIT_DEVICE void store_by_tma(Tile tile, const Sums& sums) {
    constexpr int kAcross = kWeights / kPiece;
    static_assert(kWaves * kAcross % kSlots == 0);
    SENNIT_UNROLL
    for (int first = 0; first < kWaves * kAcross; first += kSlots) {
      if (gpu::elect_one()) gpu::wait_for_tile_stores<0>();
      __syncwarp();
      SENNIT_UNROLL
      for (int piece = first; piece < first + kSlots; ++piece)
        fill_slot<kPack>(shared_.slots[warp_][piece - first],
                         &sums[piece / kAcross][piece % kAcross * kPiece / 2]);
      gpu::fence_for_tma();
      __syncwarp();
      if (!gpu::elect_one()) continue;
      SENNIT_UNROLL
      for (int piece = first; piece < first + kSlots; ++piece) {
        gpu::store_tile(a_.out, tile.weight + piece % kAcross * kPiece,
                        tile.token + piece / kAcross * kWaveRows + warp_ * 16,
                        shared_.slots[warp_][piece - first]);
      }
    }
  }

  template <uint32_t (*kPack)(float, float)>
  SENNIT_DEVICE static void fill_slot(uint8_t* slot, const float* values) {
    const int row = gpu::lane() % 16;
    SENNIT_UNROLL
    for (int i = 0; i < kPiece / 16; ++i) {
      const float* v = values + i * 8;
      const int unit = (2 * i + gpu::lane() / 16) ^ (kPiece == 64 ? row % 8 : 0);  // the 128-byte swizzle
      gpu::store_matrices(slot + row * kPiece * 2 + unit * 16,
                          {kPack(v[0], v[1]), kPack(v[2], v[3]), kPack(v[4], v[5]), kPack(v[6], v[7])});
    }
  }

  // Everything else. Up to 32 columns at a time turn in a slot, so that each lane gets four neighbours
  // in a row of the output.
  SENNIT_DEVICE void store_by_lanes(Tile tile, const Sums& sums) {
    constexpr int kColumns = kValues % 16 == 0 ? 32 : 16;
    constexpr int kQuadsPerToken = (kSwapped ? 16 : kColumns) / 4;
    const auto quad_index = [](int token, int quad) {
      return token * kQuadsPerToken + (quad ^ token % kQuadsPerToken);
    };
    float* slot = reinterpret_cast<float*>(shared_.slots[warp_][0]);
    SENNIT_UNROLL
    for (int first = 0; first < kWaves * kValues; first += kColumns / 2) {
      __syncwarp();
      SENNIT_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) {
        const int token = kSwapped ? column_of(i) : row_of(0, 0, i);
        const int weight = kSwapped ? row_of(0, 0, i) : column_of(i);
        slot[quad_index(token, weight / 4) * 4 + weight % 4] = sums[first / kValues][first % kValues + i];
      }
      __syncwarp();
      const uint32_t row = first / kValues * kWaveRows + warp_ * 16;
      const uint32_t column = first % kValues * 2;
      SENNIT_NO_UNROLL
      for (int i = gpu::lane(); i < 16 * kColumns / 4; i += kLanes) {
        const int token = i / kQuadsPerToken;
        const int quad = i % kQuadsPerToken;
        writer_.store(tile.token + (kSwapped ? column : row) + token,
                      tile.weight + (kSwapped ? row : column) + quad * 4,
                      reinterpret_cast<const float4*>(slot)[quad_index(token, quad)]);
      }
    }
  }

  const Arguments& a_;
  Shared& shared_;
  int warp_;
  ResultWriter writer_;
  gpu::RingCursor<2> terms_ring_;
};

}  // namespace sennit::gemm::sm90
