// A slice's share of the sums of step 2, on tensor cores.
#pragma once

#include "ops/mhc/sm90/step1.cuh"

namespace sennit::mhc::sm90 {

// Lane 4g + q of a warp holds eight columns: of token g in a tile, and of rows g, g + 8 and g + 16 of fn.
// A dot product does not care about the order of k, so these go into the mma as they are.
SENNIT_DEVICE int own_row() { return gpu::lane() / 4; }
SENNIT_DEVICE int own_column() {
  return static_cast<int>(threadIdx.x / gpu::kLanes * 4 + threadIdx.x % 4) * kVector;
}

// A lane's first column in a row. A warp that a short slice leaves past the end repeats the last that is not.
SENNIT_DEVICE bool is_inside(const Params& p, int slice) {
  return slice * kSliceWidth + own_column() < p.hidden;
}
SENNIT_DEVICE int warps_column(const Params& p, int slice) {
  constexpr int kWidth = 4 * kVector;
  return min(slice * kSliceWidth + static_cast<int>(threadIdx.x / gpu::kLanes) * kWidth, p.hidden - kWidth);
}
SENNIT_DEVICE int clamped_column(const Params& p, int slice) {
  return warps_column(p, slice) + static_cast<int>(threadIdx.x % 4) * kVector;
}

// Some bands of a slice of fn, as mma operands. R is exact in its type, so two terms of each weight give at
// least 16 bits of each product. Rows 0 to 7 of an operand hold the high terms, and rows 8 to 15 the low
// ones. Rows past the end of fn repeat its last, and columns past the end meet an R of zeros.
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
      request(scratch, p, first_of(p, slice, 0));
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
  SENNIT_DEVICE static void request(Words* scratch, const Params& p, const Words* from) {
    const uint32_t lane = gpu::lane();
    scratch += warp() * kRows * gpu::kLanes;
    SENNIT_UNROLL
    for (int output = 0; output < kRows; ++output) {
      gpu::copy_async(&scratch[output * gpu::kLanes + (lane ^ output % 2)], from);
      if (output + 1 < kStreams || p.outputs == kOutputs) from += static_cast<uint32_t>(p.hidden);
    }
    gpu::commit_copies();
  }

  // What this lane requests first.
  SENNIT_DEVICE static const Words* first_of(const Params& p, int slice, int first_band) {
    const uint32_t lane = gpu::lane();
    return find(p, first_band * kBandRows, lane / 8, warps_column(p, slice)) + lane % 8;
  }

  SENNIT_DEVICE static const Words* find(const Params& p, uint32_t output, uint32_t stream, uint32_t column) {
    const uint32_t row = min(output, p.outputs - 1) * kStreams + stream;
    return reinterpret_cast<const Words*>(p.fn + (row * p.hidden + column));
  }

  // Of this lane's row.
  SENNIT_DEVICE float scale(int band) const {
    return __uint_as_float((exponents_ >> 8 * band & 0xFFU) << 23U);
  }

 private:
  static constexpr int kRows = kOwnBands * kBandRows;
  static constexpr int kOperands = kOwnBands * kStreams * 2;

  SENNIT_DEVICE static uint32_t warp() { return threadIdx.x / gpu::kLanes; }

  SENNIT_DEVICE void load(const Params& p, int slice) {
    SENNIT_UNROLL
    for (int band = 0; band < kOwnBands; ++band) {
      const Words* first = find(p, band * kBandRows + own_row(), 0, clamped_column(p, slice));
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
    for (int band = 0; band < kOwnBands; ++band) {
      const auto weight = [&](int i) { return __uint_as_float(operands[band][i / 8][i / 4 % 2][i % 4]); };
      float largest = 0;
      SENNIT_UNROLL
      for (int i = 0; i < kStreams * kVector; ++i) largest = fmaxf(largest, fabsf(weight(i)));
      const Rescaling rescaling(kIsFp16 ? gpu::lanes_max<4>(largest) : 0);
      exponents_ |= __float_as_uint(rescaling.inverse) >> 23U << 8 * band;
      SENNIT_UNROLL
      for (int i = 0; i < kStreams * kVector; i += 2) {
        const TwoTerms terms(weight(i) * rescaling.factor, weight(i + 1) * rescaling.factor);
        Words& four = operands[band][i / 8][i / 4 % 2];
        four[i % 4] = terms.high;
        four[i % 4 + 1] = terms.low;
      }
    }
  }

  uint32_t exponents_ = 0;  // a byte for each band, since registers are short
};

// This warp's share of a tile's sums. The squares are the diagonal of R R^T.
template <int kOwnBands>
class Projection {
 public:
  SENNIT_DEVICE Projection(const Weights<kOwnBands>& weights, const Words (&rows)[kStreams])
      : weights_(weights) {
    SENNIT_UNROLL
    for (int i = 0; i < kStreams * 2; ++i) {
      const uint32_t b0 = rows[i / 2][i % 2 * 2];
      const uint32_t b1 = rows[i / 2][i % 2 * 2 + 1];
      SENNIT_UNROLL
      for (int band = 0; band < kOwnBands; ++band)
        mma(products_[band], weights.operands[band][i / 2][i % 2], b0, b1);
      mma(squares_, {b0, 0, b1, 0}, b0, b1);
    }
  }

  SENNIT_DEVICE void store(Sums& sums) const {
    SENNIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = gpu::lane() % 4 * 2 + i;
      SENNIT_UNROLL
      for (int band = 0; band < kOwnBands; ++band)
        sums.products[token][band * kBandRows + own_row()] =
            (products_[band][i] + products_[band][i + 2]) * weights_.scale(band);
      if (token == own_row()) sums.squares[token] = squares_[i];
    }
  }

 private:
  const Weights<kOwnBands>& weights_;
  float products_[kOwnBands][4] = {};
  float squares_[4] = {};
};

}  // namespace sennit::mhc::sm90
