// The portable product's large tile. Both operands pass through two stages of shared memory. A warp holds
// its rows of a in registers for a step, and takes the columns of b past them.
#pragma once

#include "gpu/staged_copy.cuh"
#include "ops/fp8/portable_step.cuh"

namespace sennit::fp8::portable {

inline constexpr int kLargeThreads = SENNIT_THREADS;

// Lines of 128 bytes, whose chunks are permuted so that no read of an operand meets a bank twice.
struct Lines {
  Words chunks[kLargeSide * kChunks];

  SENNIT_DEVICE Words& at(uint32_t offset, int more_lines) {
    return reinterpret_cast<Words*>(reinterpret_cast<uint8_t*>(chunks) + offset)[more_lines * kChunks];
  }
};

// In bytes. The permutation repeats every 8 lines.
SENNIT_DEVICE uint32_t offset_of(uint32_t line, uint32_t chunk) {
  return (line * kChunks + (chunk ^ (line % 2 * 4 + line % 8 / 2))) * kChunkBytes;
}

// Reads this lane's share of 16 lines.
class Reader {
 public:
  SENNIT_DEVICE gpu::Fp8Bytes read(Lines& lines, int first) const {
    return gather([&](int more_lines, int more_chunks) {
      return lines.at(offset_ ^ more_chunks * kChunkBytes, first + more_lines);
    });
  }

 private:
  uint32_t offset_ = offset_of(gpu::Operand::line(0), gpu::Operand::part(0));
};

struct Stage {
  Lines a;
  Lines b;
};

union LargeShared {
  Stage stages[kLargeStages];
  float results[kLargeSide][kLargeSide];
};
static_assert(sizeof(LargeShared) == kLargeSharedBytes);

// This thread's part in bringing a tile's lines of one operand to shared memory, a step at a time.
// Lines past the matrix hold anything, and reach only sums that are dropped.
class Feed {
 public:
  SENNIT_DEVICE Feed(const uint8_t* matrix, int64_t stride, int first, int lines, int k)
      : tile_(matrix + first * stride), stride_(stride), lines_(lines - first), k_(k) {}

  SENNIT_DEVICE void start(int step, Lines& to) {
    const uint8_t* from = tile_ + step * kScaleBlock + (line(0) * stride_ + chunk() * kChunkBytes);
    if (is_whole(step)) {
      SENNIT_UNROLL
      for (int i = 0; i < kPasses; ++i, from += kPassLines * stride_)
        copies_[i].start(place(to, i), from, is_inside(i));
      return;
    }
    const int bytes = k_ - step * kScaleBlock - chunk() * kChunkBytes;
    SENNIT_NO_UNROLL
    for (int i = 0; i < kPasses && is_inside(i); ++i, from += kPassLines * stride_) {
      if (k_ % kChunkBytes == 0 && bytes > 0) {
        gpu::copy_async(&place(to, i), from);
      } else {
        place(to, i) = load_ragged(from, bytes);
      }
    }
  }

  SENNIT_DEVICE void finish(int step, Lines& to) const {
    if (!is_whole(step)) return;
    SENNIT_UNROLL
    for (int i = 0; i < kPasses; ++i) copies_[i].finish(place(to, i));
  }

 private:
  static constexpr int kPassLines = kLargeThreads / kChunks;
  static constexpr int kPasses = kLargeSide / kPassLines;

  SENNIT_DEVICE static int chunk() { return threadIdx.x % kChunks; }
  SENNIT_DEVICE static int line(int pass) { return threadIdx.x / kChunks + pass * kPassLines; }
  SENNIT_DEVICE static Words& place(Lines& in, int pass) {
    return in.at(offset_of(line(0), chunk()), pass * kPassLines);
  }

  [[nodiscard]] SENNIT_DEVICE bool is_whole(int step) const {
    return k_ % kChunkBytes == 0 && step < k_ / kScaleBlock;
  }

  [[nodiscard]] SENNIT_DEVICE bool is_inside(int pass) const { return line(0) < lines_ - pass * kPassLines; }

  const uint8_t* tile_;
  int64_t stride_;
  int lines_;
  int k_;
  gpu::StagedCopy copies_[kPasses];
};

class LargeTile {
 public:
  SENNIT_DEVICE explicit LargeTile(const ProductParams& p)
      : p_(p),
        first_row_(gpu::warp() % kWarpsDown * kWarpRows),
        first_column_(gpu::warp() / kWarpsDown * kWarpColumns) {
    constexpr uint32_t kBand =
        16;  // the rows of tiles that run side by side, so that their operands fit in L2
    const uint32_t band_tiles = kBand * ceil_div(p.n, kLargeSide);
    const uint32_t first = blockIdx.x / band_tiles * kBand;
    const uint32_t height = min(kBand, ceil_div(p.m, kLargeSide) - first);
    top_ = (first + blockIdx.x % band_tiles % height) * kLargeSide;
    left_ = blockIdx.x % band_tiles / height * kLargeSide;
  }

  // The barrier says both that one stage is full and that the other is spent.
  template <Type kA, Type kB>
  SENNIT_DEVICE void add_steps() {
    const int steps = ceil_div(p_.k, kScaleBlock);
    Feed a(p_.a, p_.a_stride, top_, p_.m, p_.k);
    Feed b(p_.b, p_.b_stride, left_, p_.n, p_.k);
    BlockScales scales;
    SENNIT_NO_UNROLL
    for (int next = 0; next <= steps; ++next) {
      gpu::wait_for_copies<0>();
      __syncthreads();
      Stage& filling = shared().stages[next & 1];
      const float factor = scales.factor();
      if (next < steps) {
        a.start(next, filling.a);
        b.start(next, filling.b);
        gpu::commit_copies();
        scales = block_scales(p_, own_row(), left_, next);
      }
      if (next > 0) add_step<kA, kB>(shared().stages[~next & 1], factor);
      a.finish(next, filling.a);
      b.finish(next, filling.b);
    }
  }

  // The sums turn in shared memory, so that each lane gets four neighbours in a row.
  SENNIT_DEVICE void write() {
    constexpr int kQuads = kWarpColumns / 4;
    const auto result = [this](int row, int column) -> float& {
      return shared().results[first_row_ + row][first_column_ + (column ^ (row % 4 * 8))];
    };
    const int column = gpu::lane() % kQuads * 4;
    __syncthreads();
    SENNIT_UNROLL
    for (int i = 0; i < kDown * kAcross; ++i) {
      SENNIT_UNROLL
      for (int v = 0; v < Tile::kValues; ++v) {
        result(i / kAcross * 16 + Tile::row(v), i % kAcross * 16 + Tile::column(v)) =
            sums_[i / kAcross][i % kAcross].values[v];
      }
    }
    gpu::sync_lanes();
    const ColumnTerms terms(p_, left_ + first_column_ + column);
    const float own_scale = row_scale(p_, own_row());
    ResultWriter writer(p_);
    SENNIT_NO_UNROLL
    for (int first = 0; first < kWarpRows; first += gpu::kLanes / kQuads) {
      const int row = first + gpu::lane() / kQuads;
      const float4 sums = reinterpret_cast<const float4&>(result(row, column));
      writer.store(top_ + first_row_ + row, left_ + first_column_ + column,
                   terms.apply(sums, gpu::from_lane(own_scale, row)));
    }
    writer.publish_amax();
  }

 private:
  static constexpr int kWarpRows = 32;
  static constexpr int kWarpsDown = kLargeSide / kWarpRows;
  static constexpr int kWarpColumns = kLargeSide / (kLargeThreads / gpu::kLanes / kWarpsDown);
  static constexpr int kDown = kWarpRows / 16;
  static constexpr int kAcross = kWarpColumns / 16;
  static_assert(kWarpRows <= gpu::kLanes);

  SENNIT_DEVICE static LargeShared& shared() { return gpu::dynamic_shared<LargeShared>(); }

  // The row whose scales this lane fetches for its warp.
  [[nodiscard]] SENNIT_DEVICE int own_row() const {
    return min(top_ + first_row_ + gpu::lane() % kWarpRows, p_.m - 1);
  }

  template <Type kA, Type kB>
  SENNIT_DEVICE void add_step(Stage& stage, float own_factor) {
    gpu::Fp8Lines<kA> a[kDown];
    Tile factors[kDown];
    SENNIT_UNROLL
    for (int r = 0; r < kDown; ++r) {
      a[r] = gpu::Fp8Lines<kA>(reader_.read(stage.a, first_row_ + r * 16));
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
      if (c > 0 && left_ + first_column_ + c * 16 >= p_.n) return;
      const gpu::Fp8Lines<kB> b(reader_.read(stage.b, first_column_ + c * 16));
      SENNIT_UNROLL
      for (int r = 0; r < kDown; ++r) {
        const Tile part = gpu::multiply(a[r], b);
        SENNIT_UNROLL
        for (int v = 0; v < Tile::kValues; ++v)
          sums_[r][c].values[v] = fmaf(part.values[v], factors[r].values[v], sums_[r][c].values[v]);
      }
    }
  }

  const ProductParams& p_;
  Reader reader_;
  int first_row_;  // of this warp, in the tile
  int first_column_;
  int top_;
  int left_;
  Tile sums_[kDown][kAcross] = {};
};

}  // namespace sennit::fp8::portable
