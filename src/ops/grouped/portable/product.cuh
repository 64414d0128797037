// One tile of a grouped product, for any GPU: up to 64 rows, from anywhere in a, by two runs of 128 columns.
//
// A warp has all the rows, and the same columns of each half, so that a gate and its up meet in one lane. The
// rows and all scales pass through two stages of shared memory. Each 32 of K is multiplied from zero, scaled
// and added in fp32, in order. So a row's bits depend on neither its place nor the other rows.
#pragma once

#include "gpu/runs.cuh"
#include "ops/grouped/portable/weights.cuh"

namespace sennit::grouped::portable {

using gpu::kRun;
using gpu::Run;

// The columns of b that a tile has. Each half stops at its end, and repeats the last there.
struct Columns {
  int first[2];
  int end[2];

  // Those of a tile of neighbours.
  SENNIT_DEVICE static Columns adjacent(int tile, int n) {
    return {{tile * kColumns, tile * kColumns + kHalf}, {n, n}};
  }

  SENNIT_DEVICE int at(int column) const {
    return column < kHalf ? min(first[0] + column, end[0] - 1) : min(first[1] + column - kHalf, end[1] - 1);
  }
};

class Product {
 public:
  SENNIT_DEVICE explicit Product(int rows) : rows_(rows) {}

  // By the whole block, after a barrier. line_of(row) is that of a.
  template <class Step, class LineOf>
  SENNIT_DEVICE void multiply(const Operand& a, LineOf line_of, const Operand& b, int group, Columns columns,
                              int k) {
    const int own_line = line_of(min(own_row(), rows_ - 1));
    Loads loads(a.line(own_line), a.scales_of(own_line), b.scales_of(columns.at(threadIdx.x), group));
    PieceLines lines[kFragments];
    SENNIT_UNROLL
    for (int i = 0; i < kFragments * kPieces; ++i)
      lines[i / kPieces][i % kPieces] =
          b.line(columns.at(left_of(i / kPieces) + gpu::Operand::line(i % kPieces)), group);

    // The barrier says both that one stage is full and that the other is spent.
    Step next[kFragments]{};
    SENNIT_NO_UNROLL
    for (int first = -kStep; first < k; first += kStep) {
      Stage& stage = shared().stages[first / kStep & 1];
      Step weights[kFragments];
      SENNIT_UNROLL
      for (int i = 0; i < kFragments; ++i) weights[i] = next[i];
      if (first >= 0) loads.finish(stage);
      __syncthreads();
      loads.start(first + kStep, k);
      SENNIT_UNROLL
      for (int i = 0; i < kFragments; ++i) next[i].load(lines[i], first + kStep, k);
      SENNIT_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        if (first >= 0 && first + g * kGroup < k) add_group(stage, weights, g);
      }
    }
  }

  // Calls use(row, column in a half, run) in all lanes together, with value(the first half's sum, the
  // second's) for each of the run. Rows up to the next multiple of 16 come too, and hold anything.
  template <class Value, class Use>
  SENNIT_DEVICE void for_each_run(Value value, Use use) const {
    auto& values = shared().values;
    __syncthreads();
    SENNIT_UNROLL
    for (int r = 0; r < kDown; ++r) {
      if (r * kSide >= rows_) continue;
      SENNIT_UNROLL
      for (int i = 0; i < kAcross * Tile::kValues; ++i) {
        const int c = i / Tile::kValues;
        const int v = i % Tile::kValues;
        values[r * kSide + Tile::row(v)][left_of(c) + Tile::column(v)] =
            value(sums_[r][c].values[v], sums_[r][kAcross + c].values[v]);
      }
    }
    __syncthreads();
    static_assert(kThreads == kSide * kHalf / kRun);
    const int column = static_cast<int>(threadIdx.x % (kHalf / kRun) * kRun);
    SENNIT_NO_UNROLL
    for (int top = 0; top < rows_; top += kSide) {
      const int row = top + static_cast<int>(threadIdx.x / (kHalf / kRun));
      Run run;
      SENNIT_UNROLL
      for (int i = 0; i < kRun; ++i) run.values[i] = values[row][column + i];
      use(row, column, run);
    }
  }

  // Calls use(row, column in the tile, run) for the sums of its rows.
  template <class Use>
  SENNIT_DEVICE void for_each_sum(Use use) const {
    SENNIT_NO_UNROLL
    for (int left = 0; left < kColumns; left += kHalf) {
      for_each_run([left](float first, float second) { return left == 0 ? first : second; },
                   [&](int row, int column, const Run& run) {
                     if (row < rows_) use(row, left + column, run);
                   });
    }
  }

 private:
  using Tile = gpu::Tile;
  using Lines = gpu::GroupLines<gpu::kE4m3>;

  static constexpr int kSide = gpu::Operand::kLines;
  static constexpr int kDown = kRows / kSide;
  static constexpr int kAcross = kHalf / kSide / (kThreads / gpu::kLanes);  // a warp's fragments in each half
  static constexpr int kFragments = 2 * kAcross;

  // The paddings spread rows over the banks.
  struct Stage {
    alignas(16) uint8_t rows[kRows][kStep + kGroup];
    float row_scales[kGroups][kRows + 8];
    float column_scales[kGroups][kColumns];
  };

  union Shared {
    Stage stages[2];
    alignas(16) float values[kRows][kHalf + 4];
  };

  // A thread brings one group of one row with its scale, and one column's scales.
  static_assert(kThreads == kRows * kGroups && kThreads == kColumns);
  SENNIT_DEVICE static int own_row() { return static_cast<int>(threadIdx.x / kGroups); }
  SENNIT_DEVICE static int own_group() { return static_cast<int>(threadIdx.x % kGroups); }

  class Loads {
   public:
    SENNIT_DEVICE Loads(const uint8_t* row, gemm::LineScales of_row, gemm::LineScales of_column)
        : row_(row), of_row_(of_row), of_column_(of_column) {}

    // Nothing waits for the loads before `finish`.
    SENNIT_DEVICE void start(int first, int k) {
      const int own = first + own_group() * kGroup;
      SENNIT_UNROLL
      for (int i = 0; i < 2; ++i)
        bytes_[i] = own + i * 16 < k ? gpu::load(row_ + own + i * 16) : gpu::Words{};
      if (own < k) row_scale_ = of_row_.load(own);
      SENNIT_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        if (first + g * kGroup < k) column_scales_[g] = of_column_.load(first + g * kGroup);
      }
    }

    SENNIT_DEVICE void finish(Stage& stage) const {
      SENNIT_UNROLL
      for (int i = 0; i < 2; ++i)
        reinterpret_cast<uint4*>(&stage.rows[own_row()][own_group() * kGroup])[i] = bits_as<uint4>(bytes_[i]);
      stage.row_scales[own_group()][own_row()] = of_row_.decode(row_scale_);
      SENNIT_UNROLL
      for (int g = 0; g < kGroups; ++g)
        stage.column_scales[g][threadIdx.x] = of_column_.decode(column_scales_[g]);
    }

   private:
    const uint8_t* row_;
    gemm::LineScales of_row_;
    gemm::LineScales of_column_;
    gpu::Words bytes_[2]{};
    uint32_t row_scale_ = 0;
    uint32_t column_scales_[kGroups]{};
  };

  SENNIT_DEVICE static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // Where one of this warp's fragments starts in the tile.
  SENNIT_DEVICE static int left_of(int fragment) {
    const int warp = static_cast<int>(threadIdx.x / gpu::kLanes);
    return fragment / kAcross * kHalf + (warp * kAcross + fragment % kAcross) * kSide;
  }

  template <class Step>
  SENNIT_DEVICE void add_group(const Stage& stage, const Step (&weights)[kFragments], int g) {
    Lines columns[kFragments];
    Tile column_scales[kFragments];
    SENNIT_UNROLL
    for (int c = 0; c < kFragments; ++c) {
      columns[c] = Lines(weights[c].group(g));
      SENNIT_UNROLL
      for (int v = 0; v < Tile::kValues; ++v)
        column_scales[c].values[v] = stage.column_scales[g][left_of(c) + Tile::column(v)];
    }
    SENNIT_UNROLL
    for (int r = 0; r < kDown; ++r) {
      if (r * kSide >= rows_) continue;
      gpu::GroupBytes bytes;
      SENNIT_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint8_t* row = stage.rows[r * kSide + gpu::Operand::line(piece)];
        bytes.pieces[piece] = *reinterpret_cast<const uint2*>(row + g * kGroup + start_of(piece));
      }
      const Lines rows(bytes);
      SENNIT_UNROLL
      for (int c = 0; c < kFragments; ++c) {
        const Tile part = gpu::multiply(rows, columns[c]);
        SENNIT_UNROLL
        for (int v = 0; v < Tile::kValues; ++v) {
          const float scale = stage.row_scales[g][r * kSide + Tile::row(v)] * column_scales[c].values[v];
          sums_[r][c].values[v] = fmaf(part.values[v], scale, sums_[r][c].values[v]);
        }
      }
    }
  }

  int rows_;
  Tile sums_[kDown][kFragments]{};
};

}  // namespace sennit::grouped::portable
