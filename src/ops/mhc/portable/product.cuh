// The portable boundary's products of R with fn and with itself, on tensor cores, from bf16 terms.
#pragma once

#include "gpu/matrix.cuh"
#include "ops/mhc/portable/rows.cuh"

namespace sennit::mhc::portable {

using gpu::Operand;
using gpu::Tile;

static_assert(Operand::kLines == kTileTokens && Operand::kParts * sizeof(Words) == kStepBytes);

inline constexpr int kPieces = Operand::kPieces;
inline constexpr int kBandRows = Operand::kLines;  // of fn

// An operand as a sum of bf16 terms, each of which adds 8 bits.
template <int kCount>
struct Terms {
  Operand terms[kCount];

  // From value(0) to value(kValues - 1). Those of fp32 rows fill only half of a piece.
  template <int kValues, class Value>
  SENNIT_DEVICE void split(int piece, Value value) {
    SENNIT_UNROLL
    for (int word = 0; word < kValues / 2; ++word) {
      float low = value(2 * word);
      float high = value(2 * word + 1);
      SENNIT_UNROLL
      for (Operand& term : terms) {
        const uint32_t pair = term.pieces[piece][word] = gpu::pack_bf16(low, high);
        low -= gpu::low_bf16(pair);
        high -= gpu::high_bf16(pair);
      }
    }
  }

  // Two such halves side by side.
  [[nodiscard]] SENNIT_DEVICE Operand join(int first, int second) const {
    Operand both;
    SENNIT_UNROLL
    for (int k = 0; k < 4 * kPieces; ++k)
      both.pieces[k / 4][k % 4] = terms[k % 4 < 2 ? first : second].pieces[k / 4][k % 2];
    return both;
  }
};

// One step of one stream: a tile of R, and a band of fn.
template <class F>
struct Factors {
  using T = typename F::Element;
  static constexpr bool kFloat32 = gpu::kSame<T, gpu::fp32>;
  using Rows = Terms<gpu::kSame<T, gpu::bf16> ? 1 : kFloat32 ? 3 : 2>;  // which is exact
  using Weights = Terms<F::kUsual && !kFloat32 ? 2 : 3>;

  // Tensor cores truncate their sums. So small terms come first, and where that error would show, a
  // product starts from zero.
  template <int kA, int kB>
  SENNIT_DEVICE static void add_product(const Params& p, Tile& sums, const Terms<kA>& a, const Terms<kB>& b) {
    const bool third_order = kFloat32 || (!F::kUsual && p.streams * p.hidden > kMaxShortRow);
    Tile product = third_order ? Tile{} : sums;
    if constexpr (kFloat32) {
      gpu::multiply_add<gpu::bf16>(product, a.join(0, 2), b.join(2, 0));
      gpu::multiply_add<gpu::bf16>(product, a.join(1, 1), b.join(0, 1));
      gpu::multiply_add<gpu::bf16>(product, a.join(0, 0), b.join(0, 1));
    } else {
      SENNIT_UNROLL
      for (int order = 2; order >= 0; --order) {
        SENNIT_UNROLL
        for (int i = 0; i < kA; ++i) {
          if (i <= order && order - i < kB && (order < 2 || third_order))
            gpu::multiply_add<gpu::bf16>(product, a.terms[i], b.terms[order - i]);
        }
      }
    }
    SENNIT_UNROLL
    for (int i = 0; i < Tile::kValues; ++i)
      sums.values[i] = third_order ? sums.values[i] + product.values[i] : product.values[i];
  }

  SENNIT_DEVICE static Rows rows(const Operand& values) {
    Rows rows{};
    if constexpr (gpu::kSame<T, gpu::bf16>) {
      rows.terms[0] = values;
    } else {
      SENNIT_UNROLL
      for (int piece = 0; piece < kPieces; ++piece)
        rows.template split<kVector<T>>(piece,
                                        [&](int k) { return gpu::value_at<T>(values.pieces[piece], k); });
    }
    return rows;
  }

  // Rows past the last repeat it.
  SENNIT_DEVICE static Weights weights(const Params& p, int first_column, int stream, int band) {
    Weights weights{};
    SENNIT_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const int output = min(band * kBandRows + Operand::line(piece), p.outputs - 1);
      const int column = F::within(p, first_column + Operand::part(piece) * kVector<T>);
      const float* row = p.fn + (output * F::streams(p) * p.hidden + column) + stream * p.hidden;
      Words words[kVector<T> / 4];
      SENNIT_UNROLL
      for (int i = 0; i < kVector<T> / 4; ++i) words[i] = F::load_within(p, row + 4 * i, column + 4 * i);
      weights.template split<kVector<T>>(piece, [&](int k) { return __uint_as_float(words[k / 4][k % 4]); });
    }
    return weights;
  }
};

// `sums` is [token][sum], with `count` sums for each token of a tile.
SENNIT_DEVICE void keep_products(float* sums, int count, int band, const Tile& products) {
  SENNIT_UNROLL
  for (int i = 0; i < Tile::kValues; ++i) {
    const int output = band * kBandRows + Tile::column(i);
    if (output < count - 1) sums[Tile::row(i) * count + output] = products.values[i];
  }
}

// They are the diagonal of R R^T.
SENNIT_DEVICE void keep_squares(float* sums, int count, const Tile& squares) {
  SENNIT_UNROLL
  for (int i = 0; i < Tile::kValues; ++i) {
    if (gpu::afresh(Tile::row(i)) == Tile::column(i))
      sums[Tile::row(i) * count + count - 1] = squares.values[i];
  }
}

}  // namespace sennit::mhc::portable
