// Every mHC op for any shape, with no instruction that a GPU may lack.
//
// A block owns whole tokens, so blocks share nothing and __syncthreads is all the ordering there is.
// A sum is added up by thread, then by lane, then by warp, whatever the number of tokens in the block.
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/numbers.cuh"
#include "ops/mhc/mixes.h"

namespace sennit::mhc {

using gpu::kLanes;

constexpr int kWarps = kPortableThreads / kLanes;
constexpr int kMaxOutputs = kMaxStreams * (kMaxStreams + 2);

template <int kTokens>
struct Shared {
  float mixes[kTokens][kMaxStreams + 1][kMaxStreams];  // comb_mix, then post_mix
  float products[kTokens][kMaxOutputs];
  float squares[kTokens];
  float weights[kTokens][kMaxStreams];
  float warp_squares[kTokens][kWarps];
};

// Not inlined: Sinkhorn for every number of streams is most of a kernel's code, and one thread runs it.
__device__ __noinline__ inline void finish_token(const Params& p, int64_t token, float* products,
                                                 float squares, float* weights) {
  finish_mixes(p, token, products, squares, weights);
}

// A thread takes kWidth columns at a time, which must divide the hidden size.
template <class T, int kTokens, int kWidth>
class Block {
 public:
  SENNIT_DEVICE Block(const Params& p, Shared<kTokens>& shared, int64_t first)
      : p_(p),
        shared_(shared),
        thread_(static_cast<int>(threadIdx.x)),
        first_(first),
        count_(min(kTokens, p.tokens - static_cast<int>(first_))) {}

  SENNIT_DEVICE void run() {
    if (p_.source == Source::kMix) load_mixes();
    __syncthreads();
    for (int t = 0; t < count_ && p_.source != Source::kResidual; ++t) write_rows(t);
    if (p_.fn == nullptr) return;
    __syncthreads();
    project();
    __syncthreads();
    if (const int t = thread_; t < count_) {
      finish_token(p_, first_ + t, shared_.products[t], shared_.squares[t], shared_.weights[t]);
    }
    __syncthreads();
    for (int t = 0; t < count_ && p_.norm_weight != nullptr; ++t) measure_collapsed(t);
    __syncthreads();
    for (int t = 0; t < count_; ++t) write_y(t);
  }

 private:
  using Values = gpu::Vector<float, kWidth>;
  static constexpr int kBlockColumns = kPortableThreads * kWidth;

  template <class Element = T>
  SENNIT_DEVICE static Values load(const void* data, int64_t at) {
    const auto raw =
        *reinterpret_cast<const gpu::Vector<Element, kWidth>*>(static_cast<const Element*>(data) + at);
    Values values;
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) values[k] = static_cast<float>(raw[k]);
    return values;
  }

  SENNIT_DEVICE static void store(void* data, int64_t at, const Values& values) {
    gpu::Vector<T, kWidth> raw;
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) raw[k] = static_cast<T>(values[k]);
    *reinterpret_cast<gpu::Vector<T, kWidth>*>(static_cast<T*>(data) + at) = raw;
  }

  SENNIT_DEVICE static float rounded(float value) { return static_cast<float>(static_cast<T>(value)); }

  SENNIT_DEVICE static void add_scaled(Values& sum, float factor, const Values& values) {
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) sum[k] = fmaf(factor, values[k], sum[k]);
  }

  // The short sum comes first, which keeps the long one's rounding error small.
  SENNIT_DEVICE static void add_dot(float& sum, const Values& a, const Values& b) {
    float dot = 0;
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) dot = fmaf(a[k], b[k], dot);
    sum += dot;
  }

  SENNIT_DEVICE int64_t row_start(int t, int stream) const {
    return ((first_ + t) * p_.streams + stream) * p_.hidden;
  }

  SENNIT_DEVICE void load_mixes() {
    const int n = p_.streams;
    const int i = thread_ / n;
    const int j = thread_ % n;
    for (int t = 0; t < count_ && i <= n; ++t) {
      const int64_t token = first_ + t;
      shared_.mixes[t][i][j] = i == n ? p_.post_mix[token * n + j] : p_.comb_mix[(token * n + i) * n + j];
    }
  }

  SENNIT_DEVICE void write_rows(int t) {
    const int n = p_.streams;
    const bool mixing = p_.source == Source::kMix;
    for (int column = thread_ * kWidth; column < p_.hidden; column += kBlockColumns) {
      const Values x = load(p_.x, (first_ + t) * p_.hidden + column);
      Values streams[kMaxStreams];
      SENNIT_UNROLL
      for (int i = 0; i < kMaxStreams; ++i) {
        if (mixing && i < n) streams[i] = load(p_.residual, row_start(t, i) + column);
      }
      for (int j = 0; j < n; ++j) {
        Values row = x;
        SENNIT_UNROLL
        for (int k = 0; k < kWidth; ++k) row[k] = mixing ? __fmul_rn(shared_.mixes[t][n][j], x[k]) : x[k];
        SENNIT_UNROLL
        for (int i = 0; i < kMaxStreams; ++i) {
          if (mixing && i < n) add_scaled(row, shared_.mixes[t][i][j], streams[i]);
        }
        store(p_.new_residual, row_start(t, j) + column, row);
      }
    }
  }

  // Each warp takes a few rows of fn at a time, over all the block's tokens. Rows and tokens past the
  // end repeat the last one.
  SENNIT_DEVICE void project() {
    constexpr int kRows = 3;  // four streams' 24 rows in one pass
    const int length = p_.streams * p_.hidden;
    for (int first_row = gpu::warp() * kRows; first_row < p_.outputs; first_row += kWarps * kRows) {
      float sums[kTokens][kRows + 1] = {};  // the last is the squares
#pragma unroll 4
      for (int at = gpu::lane() * kWidth; at < length; at += kLanes * kWidth) {
        Values weights[kRows];
        SENNIT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          weights[r] = load<float>(p_.fn, int64_t{min(first_row + r, p_.outputs - 1)} * length + at);
        }
        SENNIT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Values row = load(p_.rows(), row_start(min(t, count_ - 1), 0) + at);
          SENNIT_UNROLL
          for (int r = 0; r <= kRows; ++r) add_dot(sums[t][r], r < kRows ? weights[r] : row, row);
        }
      }
      SENNIT_UNROLL
      for (int i = 0; i < kTokens * (kRows + 1); ++i) {
        const int t = i / (kRows + 1);
        const int r = i % (kRows + 1);
        const float sum = gpu::lanes_sum(sums[t][r]);
        if (gpu::lane() != 0) continue;
        if (r < kRows && first_row + r < p_.outputs) shared_.products[t][first_row + r] = sum;
        if (r == kRows && first_row == 0) shared_.squares[t] = sum;
      }
    }
  }

  SENNIT_DEVICE Values collapsed(int t, int column) const {
    Values u{};
    for (int j = 0; j < p_.streams; ++j)
      add_scaled(u, shared_.weights[t][j], load(p_.rows(), row_start(t, j) + column));
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) u[k] = rounded(u[k]);
    return u;
  }

  SENNIT_DEVICE void measure_collapsed(int t) {
    float squares = 0;
    for (int column = thread_ * kWidth; column < p_.hidden; column += kBlockColumns) {
      const Values u = collapsed(t, column);
      add_dot(squares, u, u);
    }
    squares = gpu::lanes_sum(squares);
    if (gpu::lane() == 0) shared_.warp_squares[t][thread_ / kLanes] = squares;
  }

  // Zero past the end of the row.
  SENNIT_DEVICE Values y_at(int t, int column, float factor) const {
    if (column >= p_.hidden) return {};
    Values y = collapsed(t, column);
    if (p_.norm_weight == nullptr) return y;
    const Values weight =
        p_.norm_type == Type::kFloat32 ? load<float>(p_.norm_weight, column) : load(p_.norm_weight, column);
    SENNIT_UNROLL
    for (int k = 0; k < kWidth; ++k) y[k] = rounded(y[k] * factor * weight[k]);
    return y;
  }

  // 32 lanes take 128 columns at a time, in one piece or in four, so they hold whole FP8 groups.
  SENNIT_DEVICE void write_y(int t) {
    constexpr int kPieces = 4 / kWidth;
    float squares = 0;
    for (int warp = 0; warp < kWarps && p_.norm_weight != nullptr; ++warp)
      squares += shared_.warp_squares[t][warp];
    const float factor = inverse_rms(squares, p_.hidden, p_.norm_eps) * p_.norm_scale;
    const int64_t token = first_ + t;
    for (int start = gpu::warp() * kLanes * 4; start < p_.hidden; start += kPortableThreads * 4) {
      const int column = start + gpu::lane() * 4;
      Values y[kPieces];
      float amax = 0;
      SENNIT_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        y[piece] = y_at(t, column + piece, factor);
        if (p_.y != nullptr && column + piece < p_.hidden)
          store(p_.y, token * p_.hidden + column + piece, y[piece]);
        SENNIT_UNROLL
        for (int k = 0; k < kWidth; ++k) amax = fmaxf(amax, fabsf(y[piece][k]));
      }
      if (p_.quant == Quant::kNone) continue;
      const int group = group_size(p_.quant);
      amax = group == 32 ? gpu::lanes_max<8>(amax) : gpu::lanes_max<32>(amax);
      const float inverse =
          emit_scale(p_, token, column / group, amax, column % group == 0 && column < p_.hidden);
      SENNIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t byte = gpu::pack_e4m3(y[i / kWidth][i % kWidth] * inverse, 0);
        if (column + i < p_.hidden) p_.y_fp8[token * p_.hidden + column + i] = static_cast<uint8_t>(byte);
      }
    }
  }

  const Params& p_;
  Shared<kTokens>& shared_;
  int thread_;
  int64_t first_;
  int count_;
};

template <class T, int kTokens>
SENNIT_DEVICE void portable(const Params& p, int64_t first_token) {
  __shared__ Shared<kTokens> shared;
  if (p.hidden % 4 == 0) return Block<T, kTokens, 4>(p, shared, first_token).run();
  Block<T, kTokens, 1>(p, shared, first_token).run();
}

}  // namespace sennit::mhc
