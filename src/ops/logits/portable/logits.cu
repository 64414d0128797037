// A router's product for any GPU. A block has a few tokens and a few experts, and its warps share out H. So
// nothing passes between blocks, and a call is about one trip to memory.
#include "gpu/matrix.cuh"
#include "gpu/memory.cuh"
#include "gpu/pdl.cuh"
#include "ops/logits/params.h"

namespace sennit::logits {

using gpu::Operand;
using gpu::Tile;

static_assert(kMostLines == Operand::kLines);

constexpr int kWarps = kThreads / gpu::kLanes;
constexpr int kStep = Operand::kParts * kRun;

// A tile's rows of one operand.
struct Lines {
  const uint16_t* first;
  uint32_t count;
  uint32_t hidden;

  SENNIT_DEVICE Lines(const uint16_t* matrix, int rows, int columns, int first_row, int tile_rows)
      : first(matrix + int64_t{first_row} * columns),
        count(min(tile_rows, rows - first_row)),
        hidden(columns) {}

  SENNIT_DEVICE void prefetch() const {
    constexpr int kCacheLine = 64;
    SENNIT_NO_UNROLL
    for (uint32_t i = threadIdx.x * kCacheLine; i < count * hidden; i += kThreads * kCacheLine)
      gpu::prefetch_line(first + i);
  }

  // With zeros past its ends. Pieces from kPieces on are known to lie there.
  template <int kPieces>
  SENNIT_DEVICE Operand load(uint32_t left) const {
    Operand operand{};
    SENNIT_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const uint32_t line = Operand::line(i);
      const uint32_t column = left + Operand::part(i) * kRun;
      if (line < count && column < hidden)
        operand.pieces[i] = gpu::load(first + (line * hidden + column), gpu::evict_normal());
    }
    return operand;
  }
};

// A warp has runs of eight steps. Registers hold a whole run, or half of one if the tile needs every piece.
template <int kPieces>
SENNIT_DEVICE Tile multiply(const Lines& x, const Lines& weight, uint32_t warp) {
  constexpr int kSteps = 8;
  constexpr int kAtOnce = kSteps / kPieces;
  Tile sums{};
  SENNIT_NO_UNROLL
  for (uint32_t step = 0;; step += kAtOnce) {
    const uint32_t left = ((step / kSteps * kWarps + warp) * kSteps + step % kSteps) * kStep;
    if (left >= x.hidden) return sums;
    Operand tokens[kAtOnce];
    Operand experts[kAtOnce];
    // Backwards, so that the compiler cannot start on the first before it has asked for all.
    SENNIT_UNROLL
    for (int i = kAtOnce - 1; i >= 0; --i)
      experts[i] = weight.load<kPieces>(left + i * kStep), tokens[i] = x.load<kPieces>(left + i * kStep);
    SENNIT_UNROLL
    for (int i = 0; i < kAtOnce; ++i) gpu::multiply_add<gpu::bf16>(sums, tokens[i], experts[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moe_portable_logits(const __grid_constant__ Arguments a) {
  __shared__ float warp_sums[kWarps][kMostLines][kMostLines];
  const LogitsParams& p = a.call;
  const int first_token = static_cast<int>(blockIdx.x / a.tiles_across) * a.tile_tokens;
  const int first_expert = static_cast<int>(blockIdx.x % a.tiles_across) * a.tile_experts;
  const Lines x(p.x, p.tokens, p.hidden, first_token, a.tile_tokens);
  const Lines weight(p.weight, p.experts, p.hidden, first_expert, a.tile_experts);
  const uint32_t warp = threadIdx.x / gpu::kLanes;
  weight.prefetch();
  gpu::pdl_sync_if_supported();

  const bool is_small = Operand::kLinesOfFirstPiece < kMostLines &&
                        max(a.tile_tokens, a.tile_experts) <= Operand::kLinesOfFirstPiece;
  const Tile sums = is_small ? multiply<1>(x, weight, warp) : multiply<Operand::kPieces>(x, weight, warp);
  SENNIT_UNROLL
  for (int i = 0; i < Tile::kValues; ++i) warp_sums[warp][Tile::row(i)][Tile::column(i)] = sums.values[i];
  __syncthreads();

  const uint32_t token = threadIdx.x / kMostLines;
  const uint32_t expert = threadIdx.x % kMostLines;
  if (token >= x.count || expert >= weight.count) return;
  float sum = 0;
  SENNIT_UNROLL
  for (const auto& own : warp_sums) sum += own[token][expert];
  p.out[(int64_t{first_token} + token) * p.experts + first_expert + expert] = sum;
}

}  // namespace sennit::logits
