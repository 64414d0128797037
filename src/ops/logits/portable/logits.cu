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

constexpr int kAtOnce = 4;  // steps

// A tile's rows of one operand. Each takes 2^`fold` lines of a product, with neighbouring columns. So a small
// tile still fills the product, whose sums of like lines are the ones that count.
struct Rows {
  const uint16_t* first;
  uint32_t count;
  uint32_t hidden;

  SENNIT_DEVICE Rows(const uint16_t* matrix, int rows, int columns, int first_row, int tile_rows)
      : first(matrix + int64_t{first_row} * columns),
        count(min(tile_rows, rows - first_row)),
        hidden(columns) {}

  SENNIT_DEVICE void prefetch() const {
    constexpr int kCacheLine = 64;
    SENNIT_NO_UNROLL
    for (uint32_t i = threadIdx.x * kCacheLine; i < count * hidden; i += kThreads * kCacheLine)
      gpu::prefetch_line(first + i);
  }

  // With zeros past its ends.
  SENNIT_DEVICE Operand load(uint32_t left, uint32_t fold) const {
    Operand operand{};
    SENNIT_UNROLL
    for (int i = 0; i < Operand::kPieces; ++i) {
      const uint32_t row = Operand::line(i) >> fold;
      const uint32_t column = left + (Operand::line(i) - (row << fold)) * kStep + Operand::part(i) * kRun;
      if (row < count && column < hidden) operand.pieces[i] = gpu::load(first + (row * hidden + column));
    }
    return operand;
  }
};

template <int kSteps>
SENNIT_DEVICE Tile multiply(const Rows& x, const Rows& weight, uint32_t fold) {
  const uint32_t apart = kWarps * kStep << fold;
  Tile sums{};
  SENNIT_NO_UNROLL
  for (uint32_t left = threadIdx.x / gpu::kLanes * kStep << fold; left < x.hidden; left += kSteps * apart) {
    Operand tokens[kSteps];
    Operand experts[kSteps];
    SENNIT_UNROLL
    for (int i = 0; i < kSteps; ++i)
      experts[i] = weight.load(left + i * apart, fold), tokens[i] = x.load(left + i * apart, fold);
    SENNIT_UNROLL
    for (int i = 0; i < kSteps; ++i) gpu::multiply_add<gpu::bf16>(sums, tokens[i], experts[i]);
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moe_portable_logits(const __grid_constant__ Arguments a) {
  __shared__ float warp_sums[kWarps][kMostLines][kMostLines];
  const LogitsParams& p = a.call;
  const int first_token = static_cast<int>(blockIdx.x / a.tiles_across) * a.tile_tokens;
  const int first_expert = static_cast<int>(blockIdx.x % a.tiles_across) * a.tile_experts;
  const Rows x(p.x, p.tokens, p.hidden, first_token, a.tile_tokens);
  const Rows weight(p.weight, p.experts, p.hidden, first_expert, a.tile_experts);
  if (first_token == 0) weight.prefetch();
  gpu::pdl_sync_if_supported();

  const bool is_one_step = x.hidden <= kWarps * kStep << a.fold;
  const Tile sums = is_one_step ? multiply<1>(x, weight, a.fold) : multiply<kAtOnce>(x, weight, a.fold);
  SENNIT_UNROLL
  for (int i = 0; i < Tile::kValues; ++i)
    warp_sums[threadIdx.x / gpu::kLanes][Tile::row(i)][Tile::column(i)] = sums.values[i];
  __syncthreads();
  if (threadIdx.x >= kMostLines * kMostLines) return;

  // Neighbouring threads have the lines of one expert.
  const uint32_t token = threadIdx.x / kMostLines;
  const uint32_t line = threadIdx.x % kMostLines;
  const uint32_t expert = line >> a.fold;
  const uint32_t part = line - (expert << a.fold);
  float sum = 0;
  SENNIT_UNROLL
  for (const auto& own : warp_sums) sum += own[((token << a.fold) + part) % kMostLines][line];
  SENNIT_NO_UNROLL
  for (int apart = 1; apart < 1 << a.fold; apart *= 2) sum += gpu::from_lane_xor(sum, apart);
  if (token < x.count && expert < weight.count && part == 0)
    p.out[(int64_t{first_token} + token) * p.experts + first_expert + expert] = sum;
}

}  // namespace sennit::logits
