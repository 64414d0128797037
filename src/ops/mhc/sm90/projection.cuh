// A slice's share of the sums of step 2, on tensor cores.
#pragma once

#include "gpu/mma.cuh"
#include "ops/mhc/sm90/step1.cuh"

namespace sennit::mhc::sm90 {

// Lane 4g + q of a warp holds eight columns: of token g in a tile, and of rows g, g + 8 and g + 16 of fn.
// A dot product does not care about the order of k, so these go into the mma as they are.
SENNIT_DEVICE int own_row() { return gpu::lane() / 4; }
SENNIT_DEVICE int own_column() {
  return static_cast<int>(threadIdx.x / gpu::kLanes * 4 + threadIdx.x % 4) * kVector;
}

// Some bands of a slice of fn, as mma operands. R is exactly bf16, so two bf16 terms of each weight give 16
// bits of each product. Rows 0 to 7 of an operand hold the high terms, and rows 8 to 15 the low ones. Rows
// past the end of fn repeat its last.
template <int kOwnBands = kBands>
struct Weights {
  Words operands[kOwnBands][kStreams][2];

  SENNIT_DEVICE Weights(const Params& p, int slice) : Weights(p, slice, nullptr, [] {}) {}

  // Loads in flight take room in L1, so where shared memory leaves it little they go through `scratch`,
  // which is then kWeightBytes of that. `await` returns once fn may be read. The compiler moves such a wait
  // up to the last branch, so it is called this late to keep the arithmetic on addresses ahead of it.
  template <class Await>
  SENNIT_DEVICE Weights(const Params& p, int slice, Words* scratch, Await await) {
    if (scratch == nullptr) {
      await();
      load(p, slice);
    } else {
      await();
      request(scratch, p, slice, 0);
      collect(scratch);
    }
    split();
  }

  // Those that `request` has asked for.
  SENNIT_DEVICE explicit Weights(const Words* scratch) {
    collect(scratch);
    split();
  }

  // A warp copies its own columns, a row of fn at a time: that is H Words on. Odd rows swap neighbours,
  // against bank conflicts.
  SENNIT_DEVICE static void request(Words* scratch, const Params& p, int slice, int first_band) {
    const uint32_t lane = gpu::lane();
    scratch += warp() * kRows * gpu::kLanes;
    const Words* from =
        find(p, first_band * kBandRows, lane / 8, slice * kSliceWidth + warp() * 4 * kVector) + lane % 8;
    SENNIT_UNROLL
    for (int output = 0; output < kRows; ++output) {
      gpu::copy_async(&scratch[output * gpu::kLanes + (lane ^ output % 2)], from);
      if (output + 1 < kStreams || p.outputs == kOutputs) from += static_cast<uint32_t>(p.hidden);
    }
    gpu::commit_copies();
  }

  SENNIT_DEVICE static const Words* find(const Params& p, uint32_t output, uint32_t stream, uint32_t column) {
    const uint32_t row = min(output, p.outputs - 1) * kStreams + stream;
    return reinterpret_cast<const Words*>(p.fn + (row * p.hidden + column));
  }

 private:
  static constexpr int kRows = kOwnBands * kBandRows;
  static constexpr int kOperands = kOwnBands * kStreams * 2;

  SENNIT_DEVICE static uint32_t warp() { return threadIdx.x / gpu::kLanes; }

  SENNIT_DEVICE void load(const Params& p, int slice) {
    SENNIT_UNROLL
    for (int band = 0; band < kOwnBands; ++band) {
      const Words* first = find(p, band * kBandRows + own_row(), 0, slice * kSliceWidth + own_column());
      SENNIT_UNROLL
      for (int i = 0; i < kStreams * 2; ++i)
        operands[band][i / 2][i % 2] = first[static_cast<uint32_t>(i / 2 * p.hidden) / 4 + i % 2];
    }
  }

  SENNIT_DEVICE void collect(const Words* scratch) {
    const uint32_t lane = gpu::lane();
    scratch += warp() * kRows * gpu::kLanes;
    gpu::wait_for_copies<0>();
    __syncwarp();
    SENNIT_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      const uint32_t piece = i / 2 % 4 * 8 + (lane % 4 * 2 + i % 2 ^ own_row() % 2);
      operands[i / 8][i / 2 % 4][i % 2] = scratch[(i / 8 * kBandRows + own_row()) * gpu::kLanes + piece];
    }
  }

  SENNIT_DEVICE void split() {
    SENNIT_UNROLL
    for (int i = 0; i < kOperands; ++i) split(operands[i / 8][i / 2 % 4][i % 2]);
  }

  SENNIT_DEVICE static void split(Words& four) {
    SENNIT_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const float first = __uint_as_float(four[i]);
      const float second = __uint_as_float(four[i + 1]);
      four[i] = gpu::pack_bf16(first, second);
      four[i + 1] = gpu::pack_bf16(first - gpu::low_bf16(four[i]), second - gpu::high_bf16(four[i]));
    }
  }
};

// This warp's share of a tile's sums. The squares are the diagonal of R R^T.
template <int kOwnBands>
class Projection {
 public:
  SENNIT_DEVICE Projection(const Weights<kOwnBands>& weights, const Words (&rows)[kStreams]) {
    SENNIT_UNROLL
    for (int i = 0; i < kStreams * 2; ++i) {
      const uint32_t b0 = rows[i / 2][i % 2 * 2];
      const uint32_t b1 = rows[i / 2][i % 2 * 2 + 1];
      SENNIT_UNROLL
      for (int band = 0; band < kOwnBands; ++band)
        gpu::mma_bf16(products_[band], weights.operands[band][i / 2][i % 2], b0, b1);
      gpu::mma_bf16(squares_, {b0, 0, b1, 0}, b0, b1);
    }
  }

  SENNIT_DEVICE void store(Sums& sums) const {
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = gpu::lane() % 4 * 2 + i;
      SENNIT_UNROLL
      for (int band = 0; band < kOwnBands; ++band)
        sums.products[token][band * kBandRows + own_row()] = products_[band][i] + products_[band][i + 2];
      if (token == own_row()) sums.squares[token] = squares_[i];
    }
  }

 private:
  float products_[kOwnBands][4] = {};
  float squares_[4] = {};
};

}  // namespace sennit::mhc::sm90
