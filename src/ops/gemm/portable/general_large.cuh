// The general GEMM's large tile. Both operands pass through two stages of shared memory, and fill it, so the
// scales stay in registers: each lane loads those of one of its warp's rows, and of two of its columns.
#pragma once

#include "ops/gemm/portable/general_step.cuh"
#include "ops/gemm/portable/stages.cuh"

namespace sennit::gemm::portable {

class GeneralLargeTile {
 public:
  SENNIT_DEVICE explicit GeneralLargeTile(const ProductParams& p)
      : p_(p),
        batch_(p, kLargeSide),
        tile_(corner_of_tile(batch_.tile(), batch_.rows(), p.n)),
        own_{gpu::warp() % kWarpsDown * kRows, gpu::warp() / kWarpsDown * kColumns} {}

  // The barrier says both that one stage is full and that the other is spent.
  template <Type kA, Type kB>
  SENNIT_DEVICE void add_steps() {
    const int steps = ceil_div(p_.k, kScaleBlock);
    const int left = tile_.column + own_.column;
    OperandLoader a(batch_.a(), batch_.a_stride(), tile_.row, batch_.rows(), p_.k);
    OperandLoader b(batch_.b(), p_.b_stride, tile_.column, p_.n, p_.k);
    ScaleLoader loaders[] = {
        ScaleLoader(batch_.group_scales_of_row(tile_.row + own_.row + gpu::lane() % kRows)),
        ScaleLoader(batch_.group_scales_of_column(left + gpu::lane())),
        ScaleLoader(batch_.group_scales_of_column(left + gpu::kLanes + gpu::lane()))};
    SENNIT_NO_UNROLL
    for (int next = 0; next <= steps; ++next) {
      gpu::wait_for_copies<0>();
      __syncthreads();
      const Scales scales{loaders[0].scales(), {loaders[1].scales(), loaders[2].scales()}};
      Stage& filling = shared().stages[next & 1];
      if (next < steps) {
        a.start(next, filling.a);
        b.start(next, filling.b);
        gpu::commit_copies();
        SENNIT_UNROLL
        for (ScaleLoader& loader : loaders) loader.load(next, p_.k);
      }
      if (next > 0) add_step<kA, kB>(shared().stages[~next & 1], scales, p_.n - left);
      a.finish(next, filling.a);
      b.finish(next, filling.b);
    }
  }

  // Each lane takes four neighbours in a row of the published sums.
  SENNIT_DEVICE void write() const {
    constexpr int kQuads = kLargeSide / 4;
    publish_sums(own_, sums_);
    const int column = threadIdx.x % kQuads * 4;
    const ColumnTerms terms = batch_.terms_from(tile_.column + column);
    ResultWriter writer(p_);
    __syncthreads();
    SENNIT_NO_UNROLL
    for (int row = threadIdx.x / kQuads; row < kLargeSide; row += kLargeThreads / kQuads) {
      const float4 sums = reinterpret_cast<const float4&>(shared().sum(0, row, column));
      batch_.store(writer, tile_.row + row, tile_.column + column, terms, sums);
    }
    writer.publish_amax();
  }

 private:
  static constexpr int kRows = 32;  // of a warp's share
  static constexpr int kColumns = 2 * gpu::kLanes;
  static constexpr int kWarpsDown = kLargeSide / kRows;
  static constexpr int kDown = kRows / 16;
  static constexpr int kAcross = kColumns / 16;
  static_assert(kRows * kColumns * kLargeWarps == kLargeSide * kLargeSide);

  struct Scales {
    StepScales of_row;
    StepScales of_columns[2];
  };

  // `first` is a multiple of 16.
  SENNIT_DEVICE StepBytes read(Lines& lines, int first) const {
    StepBytes step;
    SENNIT_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      SENNIT_UNROLL
      for (int piece = 0; piece < gpu::Operand::kPieces; ++piece) {
        const int more_chunks = 2 * g + gpu::Fp8Bytes::more_chunks(0, piece);
        step.groups[g].pieces[piece] =
            lines.half_at(offset_ ^ more_chunks * kChunkBytes, first + gpu::Fp8Bytes::more_lines(piece));
      }
    }
    return step;
  }

  template <Type kA, Type kB>
  SENNIT_DEVICE void add_step(Stage& stage, const Scales& scales, int columns) {
    ScaledRows<kA> a[kDown];
    SENNIT_UNROLL
    for (int r = 0; r < kDown; ++r) a[r] = {read(stage.a, own_.row + r * 16), scales.of_row, r * 16};
    SENNIT_UNROLL
    for (int c = 0; c < kAcross; ++c) {
      // A branch for each tile keeps the compiler from starting so many at once that it spills.
      if (c * 16 >= gpu::afresh(columns)) continue;
      const ScaledColumns<kB> b(read(stage.b, own_.column + c * 16), scales.of_columns[c * 16 / gpu::kLanes],
                                c * 16 % gpu::kLanes);
      SENNIT_UNROLL
      for (int r = 0; r < kDown; ++r) {
        const Tile step = multiply_step(a[r], b);
        SENNIT_UNROLL
        for (int v = 0; v < Tile::kValues; ++v) sums_[r][c].values[v] += step.values[v];
      }
    }
  }

  const ProductParams& p_;
  Batch batch_;
  Corner tile_;
  Corner own_;  // within the tile
  uint32_t offset_ = kept(Lines::offset_of(gpu::Operand::line(0), gpu::GroupBytes::chunk(0)) +
                          gpu::GroupBytes::half(0) * sizeof(uint2));
  Tile sums_[kDown][kAcross] = {};
};

}  // namespace sennit::gemm::portable
