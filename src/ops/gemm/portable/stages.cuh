// The shared memory of the portable GEMM's large tiles, and how operands get in and sums out.
#pragma once

#include "gpu/staged_copy.cuh"
#include "gpu/tile_scheduler.cuh"
#include "ops/gemm/portable/step.cuh"

namespace sennit::gemm::portable {

inline constexpr int kLargeThreads = SENNIT_THREADS;
inline constexpr int kLargeWarps = kLargeThreads / gpu::kLanes;

// The same value, which the compiler can no longer work out again at each use. An H100 runs next to no
// other instruction beside an mma.sync, so each one in the loop costs time.
SENNIT_DEVICE uint32_t kept(uint32_t value) { return gpu::from_lane(value, gpu::lane()); }

// One step of a tile's operand. Each line's chunks are permuted, so that no read meets a bank twice.
struct Lines {
  Words chunks[kLargeSide * kChunks];

  // In bytes. The permutation repeats every 8 lines.
  SENNIT_DEVICE static uint32_t offset_of(uint32_t line, uint32_t chunk) {
    return (line * kChunks + (chunk ^ (line % 2 * 4 + line % 8 / 2))) * kChunkBytes;
  }

  SENNIT_DEVICE Words& at(uint32_t offset, int more_lines) {
    return reinterpret_cast<Words*>(reinterpret_cast<uint8_t*>(chunks) + offset)[more_lines * kChunks];
  }

  SENNIT_DEVICE uint2 half_at(uint32_t offset, int more_lines) const {
    return reinterpret_cast<const uint2*>(reinterpret_cast<const uint8_t*>(chunks) +
                                          offset)[more_lines * kChunks * 2];
  }
};

struct Stage {
  Lines a;
  Lines b;
};

union LargeShared {
  Stage stages[kLargeStages];
  float sums[kLargeSide][kLargeSide];

  // Columns are permuted too. `top` is a multiple of 4.
  SENNIT_DEVICE float& sum(int top, int row, int column) { return sums[top + row][column ^ (row % 4 * 8)]; }
};
static_assert(sizeof(LargeShared) == kLargeSharedBytes);

SENNIT_DEVICE LargeShared& shared() { return gpu::dynamic_shared<LargeShared>(); }

// Where a tile starts, or a warp's share of one.
struct Corner {
  int row;
  int column;
};

SENNIT_DEVICE Corner corner_of_tile(uint32_t index, int m, int n) {
  constexpr uint32_t kBand = 16;
  const auto [row, column] =
      gpu::place_in_bands(index, ceil_div(m, kLargeSide), ceil_div(n, kLargeSide), kBand);
  return {static_cast<int>(row) * kLargeSide, static_cast<int>(column) * kLargeSide};
}

// Puts each warp's sums where the stages were.
template <int kDown, int kAcross>
SENNIT_DEVICE void publish_sums(const Corner& own, const Tile (&sums)[kDown][kAcross]) {
  __syncthreads();
  SENNIT_UNROLL
  for (int i = 0; i < kDown * kAcross; ++i) {
    SENNIT_UNROLL
    for (int v = 0; v < Tile::kValues; ++v) {
      shared().sum(own.row + i / kAcross * 16, Tile::row(v),
                   own.column + i % kAcross * 16 + Tile::column(v)) =
          sums[i / kAcross][i % kAcross].values[v];
    }
  }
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
  uint32_t offset_ = kept(Lines::offset_of(gpu::Operand::line(0), gpu::Operand::part(0)));
};

// This thread's part in filling the stages with one operand, step after step. Lines past the matrix
// repeat its last.
class OperandLoader {
 public:
  SENNIT_DEVICE OperandLoader(const uint8_t* matrix, int64_t stride, int first, int lines, int k)
      : next_(matrix + min(first + line(), lines - 1) * stride + first_byte()),
        stride_(stride),
        more_lines_(kept(max(lines - 1 - first - line(), 0))),
        k_(k),
        whole_steps_(k % kChunkBytes == 0 && stride <= UINT32_MAX ? k / kScaleBlock : 0) {}

  SENNIT_DEVICE void start(int step, Lines& to) {
    if (step < whole_steps_) {
      SENNIT_UNROLL
      for (uint32_t i = 0; i < kPasses; ++i)
        copies_[i].start(place(to, i), {next_, i * kPassLines, more_lines_, static_cast<uint32_t>(stride_)});
    } else {
      fill_slowly(k_ - step * kScaleBlock - first_byte(), to);
    }
    next_ += kScaleBlock;
  }

  SENNIT_DEVICE void finish(int step, Lines& to) const {
    if (step >= whole_steps_) return;
    SENNIT_UNROLL
    for (int i = 0; i < kPasses; ++i) copies_[i].finish(place(to, i));
  }

 private:
  static constexpr int kPassLines = kLargeThreads / kChunks;
  static constexpr int kPasses = kLargeSide / kPassLines;

  SENNIT_DEVICE static int line() { return threadIdx.x / kChunks; }
  SENNIT_DEVICE static int first_byte() { return threadIdx.x % kChunks * kChunkBytes; }
  SENNIT_DEVICE Words& place(Lines& in, int pass) const { return in.at(offset_, pass * kPassLines); }

  // For the last step, or lines that are not aligned. Zeros follow the end of K.
  SENNIT_DEVICE void fill_slowly(int bytes, Lines& to) const {
    SENNIT_NO_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      const uint8_t* from = next_ + min(static_cast<uint32_t>(i * kPassLines), more_lines_) * stride_;
      if (k_ % kChunkBytes == 0 && bytes > 0) {
        gpu::copy_async(&place(to, i), from);
      } else {
        place(to, i) = gpu::load_ragged(from, bytes);
      }
    }
  }

  const uint8_t* next_;
  int64_t stride_;
  uint32_t more_lines_;
  uint32_t offset_ = kept(Lines::offset_of(line(), threadIdx.x % kChunks));
  int k_;
  int whole_steps_;
  gpu::StagedCopy copies_[kPasses];
};

}  // namespace sennit::gemm::portable
