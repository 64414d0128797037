// The portable GEMM's large tile. Both operands pass through two stages of shared memory. A warp holds
// its rows of a in registers, and takes its columns of b past them, 16 at a time.
#pragma once

#include "ops/gemm/portable/stages.cuh"

namespace sennit::gemm::portable {

// A warp's share of the tile. With kInPlace the matrix instruction keeps the sums for all of K. That spares
// their additions, and leaves registers for a square share, which has fewer values to widen.
template <bool kInPlace>
class LargeShare {
 public:
  SENNIT_DEVICE LargeShare(const ProductParams& p, Corner tile)
      : p_(p),
        tile_(tile),
        own_{gpu::warp() % kWarpsDown * kRows,
             kColumns == kLargeSide ? 0 : gpu::warp() / kWarpsDown * kColumns} {}

  // The barrier says both that one stage is full and that the other is spent.
  template <Type kA, Type kB>
  SENNIT_DEVICE void add_steps() {
    const int steps = ceil_div(p_.k, kScaleBlock);
    const int columns = gpu::from_lane(p_.n - tile_.column - own_.column, 0);
    OperandLoader a(p_.a, p_.a_stride, tile_.row, p_.m, p_.k);
    OperandLoader b(p_.b, p_.b_stride, tile_.column, p_.n, p_.k);
    BlockScales scales(p_, min(tile_.row + own_.row + gpu::lane() % kRows, p_.m - 1), tile_.column);
    SENNIT_NO_UNROLL
    for (int next = 0; next <= steps; ++next) {
      gpu::wait_for_copies<0>();
      __syncthreads();
      const float factor = scales.factor();
      Stage& filling = shared().stages[next & 1];
      if (next < steps) {
        a.start(next, filling.a);
        b.start(next, filling.b);
        gpu::commit_copies();
      }
      if constexpr (!kInPlace) scales.load_next();
      if constexpr (kInPlace) {
        if (next > 0 && columns > 0) add_step_in_place<kA, kB>(shared().stages[~next & 1]);
      } else {
        if (next > 0) add_step<kA, kB>(shared().stages[~next & 1], columns, factor);
      }
      a.finish(next, filling.a);
      b.finish(next, filling.b);
    }
  }

  SENNIT_DEVICE void publish() const { publish_sums(own_, sums_); }

 private:
  static constexpr int kRows = kInPlace ? 64 : 32;
  static constexpr int kWarpsDown = kLargeSide / kRows;
  static constexpr int kColumns = kLargeSide / (kLargeWarps / kWarpsDown);
  static constexpr int kDown = kRows / 16;
  static constexpr int kAcross = kColumns / 16;

  template <Type kA, Type kB>
  SENNIT_DEVICE void add_step(Stage& stage, int columns, float own_factor) {
    gpu::Fp8Lines<kA> a[kDown];
    Tile factors[kDown];
    SENNIT_UNROLL
    for (int r = 0; r < kDown; ++r) {
      a[r] = gpu::Fp8Lines<kA>(reader_.read(stage.a, own_.row + r * 16));
      SENNIT_UNROLL
      for (int v = 0; v < Tile::kValues; ++v) {
        const int first = gpu::first_in_row(v);
        factors[r].values[v] =
            first < v ? factors[r].values[first] : gpu::from_lane(own_factor, r * 16 + Tile::row(v));
      }
    }
    SENNIT_UNROLL
    for (int c = 0; c < kAcross; ++c) {
      // This branch also keeps the compiler from starting so many tiles at once that it spills.
      if (c > 0 && c * 16 >= columns) return;
      const gpu::Fp8Lines<kB> b(reader_.read(stage.b, own_.column + c * 16));
      SENNIT_UNROLL
      for (int r = 0; r < kDown; ++r) {
        const Tile part = gpu::multiply(a[r], b);
        SENNIT_UNROLL
        for (int v = 0; v < Tile::kValues; ++v)
          sums_[r][c].values[v] = fmaf(part.values[v], factors[r].values[v], sums_[r][c].values[v]);
      }
    }
  }

  // A slice at a time, so that only half of a's values are held.
  template <Type kA, Type kB>
  SENNIT_DEVICE void add_step_in_place(Stage& stage) {
    SENNIT_UNROLL
    for (int slice = 0; slice < gpu::Fp8Bytes::kSlices; ++slice) {
      gpu::Fp8Lines<kA> a[kDown];
      SENNIT_UNROLL
      for (int r = 0; r < kDown; ++r) a[r] = gpu::Fp8Lines<kA>(reader_.read(stage.a, own_.row + r * 16));
      SENNIT_UNROLL
      for (int c = 0; c < kAcross; ++c) {
        const gpu::Fp8Lines<kB> b(reader_.read(stage.b, own_.column + c * 16));
        SENNIT_UNROLL
        for (int r = 0; r < kDown; ++r) gpu::accumulate(sums_[r][c], a[r], b, slice);
      }
    }
  }

  const ProductParams& p_;
  Corner tile_;
  Corner own_;  // within the tile
  Reader reader_;
  Tile sums_[kDown][kAcross] = {};
};

// Each warp takes some whole rows of the published sums, and each lane four neighbours in a row.
SENNIT_DEVICE void write_large_tile(const ProductParams& p, Corner tile) {
  constexpr int kRows = kLargeSide / kLargeWarps;
  constexpr int kQuads = kLargeSide / 4;
  static_assert(kRows <= gpu::kLanes);
  const int top = gpu::warp() * kRows;
  const int column = gpu::lane() % kQuads * 4;
  const ColumnTerms terms(p, tile.column + column);
  const float own_scale = row_scale(p, min(tile.row + top + gpu::lane() % kRows, p.m - 1));
  ResultWriter writer(p);
  __syncthreads();
  SENNIT_NO_UNROLL
  for (int first = 0; first < kRows; first += gpu::kLanes / kQuads) {
    const int row = first + gpu::lane() / kQuads;
    const float4 sums = reinterpret_cast<const float4&>(shared().sum(top, row, column));
    writer.store(tile.row + top + row, tile.column + column,
                 terms.apply(sums, gpu::from_lane(own_scale, row)));
  }
  writer.publish_amax();
}

SENNIT_DEVICE void multiply_large_tile(const ProductParams& p) {
  const Corner tile = corner_of_tile(blockIdx.x, p.m, p.n);
  const bool may_sum_in_place =
      p.recipe != Recipe::kBlock && p.batch_invariant == 0 && is_e4m3(p.a_type) && is_e4m3(p.b_type);
  if (gpu::kAccumulatesFp8 && may_sum_in_place) {
    LargeShare<gpu::kAccumulatesFp8> share(p, tile);
    share.add_steps<gpu::kE4m3, gpu::kE4m3>();
    share.publish();
  } else {
    LargeShare<false> share(p, tile);
    with_types(p, [&]<Type kA, Type kB> { share.add_steps<kA, kB>(); });
    share.publish();
  }
  write_large_tile(p, tile);
}

}  // namespace sennit::gemm::portable
