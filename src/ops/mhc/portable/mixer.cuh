// The portable boundary's step 1, and a slice's share of the sums of step 2.
//
// The block takes one tile of one panel at a time. First each thread makes 16 bytes of each row of R. Then
// each warp multiplies a share of the tile: one step, of half of the streams. Last the shares are added up.
//
// R may replace the residual, since a thread loads a piece of every stream before it stores that piece of
// any. What it loads past the last token or column, which another may be storing, reaches no result.
#pragma once

#include "ops/mhc/portable/product.cuh"

namespace sennit::mhc::portable {

inline constexpr int kPanelVectors = kPanelBytes / sizeof(Words);
inline constexpr int kPanelSteps = kPanelBytes / kStepBytes;
static_assert(kTileTokens * kPanelVectors == kThreads && kShares == 2 * kPanelSteps);

// 16 bytes of each row of one token. Past the last token it repeats that, and is not `present`.
template <class F>
class Piece {
 public:
  using T = typename F::Element;
  using Inputs = Words[F::kMostStreams + 1];  // the streams, and last x

  SENNIT_DEVICE Piece(const Params& p, int token, int column) : p_(p), token_(token), column_(column) {}

  [[nodiscard]] SENNIT_DEVICE bool present() const { return token_ < p_.tokens && column_ < p_.hidden; }
  [[nodiscard]] SENNIT_DEVICE uint64_t token() const {
    return static_cast<uint32_t>(min(token_, p_.tokens - 1));
  }

  [[nodiscard]] SENNIT_DEVICE Words load_x() const {
    return F::load_within(p_, static_cast<const T*>(p_.x) + offset(1), column_, gpu::evict_first());
  }

  template <class... Policy>
  [[nodiscard]] SENNIT_DEVICE Words load(const void* rows, int stream, Policy... policy) const {
    return F::load_within(p_, static_cast<const T*>(rows) + offset(F::streams(p_)) + stream * p_.hidden,
                          column_, policy...);
  }

  SENNIT_DEVICE void store(int stream, const Words& row) const {
    T* at = static_cast<T*>(p_.new_residual) + offset(F::streams(p_)) + stream * p_.hidden;
    F::kUsual ? gpu::store(at, row) : F::store(p_, at, column_, row);
  }

  // A row of R. factor(i) multiplies inputs[i].
  template <class Factor>
  SENNIT_DEVICE static Words mixed(const Inputs& inputs, Factor factor) {
    return rounded<T>([&](int k) {
      float sum = __fmul_rn(factor(F::kMostStreams), gpu::value_at<T>(inputs[F::kMostStreams], k));
      SENNIT_UNROLL
      for (int i = 0; i < F::kMostStreams; ++i) sum = fmaf(factor(i), gpu::value_at<T>(inputs[i], k), sum);
      return sum;
    });
  }

 private:
  [[nodiscard]] SENNIT_DEVICE uint64_t offset(uint32_t rows) const {
    return token() * (rows * p_.hidden) + static_cast<uint32_t>(F::within(p_, column_));
  }

  const Params& p_;
  int token_;
  int column_;
};

// A tile of a panel.
struct Patch {
  int first_token;
  int first_column;
  int tile;  // in its group
};

template <class F>
SENNIT_DEVICE Piece<F> own_piece(const Params& p, const Patch& at, int own) {
  return {p, at.first_token + own / kPanelVectors,
          at.first_column + own % kPanelVectors * kVector<typename F::Element>};
}

// With four streams a panel's weights stay in registers, and R passes through shared memory.
template <class F>
class UsualMixer {
 public:
  SENNIT_DEVICE UsualMixer(const Params& p, const Group& group, const Patch& first, Shared& shared)
      : p_(p), shared_(shared.mixing) {
    fetch(first);
    if (p.source == Source::kMix) share_mixes(group);
  }

  SENNIT_DEVICE void start_panel(int first_column) {
    SENNIT_UNROLL
    for (Weights& weights : weights_) weights = {};
    if (p_.fn == nullptr) return;
    SENNIT_UNROLL
    for (int k = 0; k < kOwnShares * kHalf * kBands; ++k) {
      const int share = share_of(k / (kHalf * kBands));
      const int stream = share / kPanelSteps * kHalf + k / kBands % kHalf;
      weights_[k] =
          Factors<F>::weights(p_, first_column + share % kPanelSteps * F::kStepColumns, stream, k % kBands);
    }
  }

  // Starts on the inputs of `next`, if there are `more`.
  SENNIT_DEVICE void make_rows(const Patch& at, const Patch& next, bool more) {
    const int slot = thread_ / kPanelVectors;
    Words rows[kUsualStreams];
    if (p_.source == Source::kMix) {
      SENNIT_UNROLL
      for (int j = 0; j < kUsualStreams; ++j) {
        const auto& factors = shared_.usual.mixes[at.tile * kTileTokens + slot];
        rows[j] = Piece<F>::mixed(inputs_,
                                  [&](int i) { return i < kUsualStreams ? factors[j][i] : factors[i][j]; });
      }
    } else {
      SENNIT_UNROLL
      for (int k = 0; k < 4 * kUsualStreams; ++k)  // one of the two was never fetched, and is zero
        rows[k / 4][k % 4] = inputs_[k / 4][k % 4] | inputs_[kUsualStreams][k % 4];
    }
    SENNIT_UNROLL
    for (Words& input : inputs_) input = {};
    if (more) fetch(next);
    const Piece<F> piece = own_piece<F>(p_, at, thread_);
    if (piece.present() && p_.source != Source::kResidual) {
      SENNIT_UNROLL
      for (int j = 0; j < kUsualStreams; ++j) piece.store(j, rows[j]);
    }
    SENNIT_UNROLL
    for (int j = 0; j < kUsualStreams; ++j) staged(j, slot, thread_ % kPanelVectors) = rows[j];
    if (piece.present()) return;
    SENNIT_UNROLL
    for (int j = 0; j < kUsualStreams; ++j) staged(j, slot, thread_ % kPanelVectors) = {};
  }

  SENNIT_DEVICE void project(const Patch& /*at*/) const {
    SENNIT_UNROLL
    for (int own = 0; own < kOwnShares; ++own) {
      const int share = share_of(own);
      Tile products[kBands] = {};
      Tile squares{};
      SENNIT_UNROLL
      for (int j = 0; j < kHalf; ++j) {
        Operand rows;
        SENNIT_UNROLL
        for (int i = 0; i < kPieces; ++i)
          rows.pieces[i] = staged(share / kPanelSteps * kHalf + j, Operand::line(i),
                                  share % kPanelSteps * Operand::kParts + Operand::part(i));
        const auto terms = Factors<F>::rows(rows);
        Factors<F>::add_product(p_, squares, terms, terms);
        SENNIT_UNROLL
        for (int band = 0; band < kBands; ++band)
          Factors<F>::add_product(p_, products[band], terms, weights_[(own * kHalf + j) * kBands + band]);
      }
      float* sums = &shared_.share_sums[share * kTileTokens * kSums];
      SENNIT_UNROLL
      for (int band = 0; band < kBands; ++band) keep_products(sums, kSums, band, products[band]);
      keep_squares(sums, kSums, squares);
    }
  }

 private:
  using Weights = typename Factors<F>::Weights;
  static constexpr int kSums = most_sums(kUsualStreams);
  static constexpr int kBands = ceil_div(kSums - 1, kBandRows);
  static constexpr int kHalf = kUsualStreams / 2;
  static constexpr int kOwnShares = kShares / kWarps;

  SENNIT_DEVICE int share_of(int own) const { return own * kWarps + thread_ / kLanes; }

  // A line's vectors are shuffled, so that no layout of an operand meets a bank conflict.
  SENNIT_DEVICE Words& staged(int stream, int line, int vector) const {
    return reinterpret_cast<Words*>(shared_.usual.rows[stream][line])[vector ^ (line % 2 * 4 + line / 2 % 4)];
  }

  SENNIT_DEVICE void fetch(const Patch& at) {
    const Piece<F> piece = own_piece<F>(p_, at, thread_);
    const auto streams = [&](gpu::CachePolicy policy) {
      SENNIT_UNROLL
      for (int j = 0; j < kUsualStreams; ++j) inputs_[j] = piece.load(p_.residual, j, policy);
    };
    if (p_.source == Source::kResidual) return streams(gpu::evict_normal());
    inputs_[kUsualStreams] = piece.load_x();
    if (p_.source == Source::kMix) streams(gpu::evict_first());
  }

  // A barrier follows before they are used.
  SENNIT_DEVICE void share_mixes(const Group& group) const {
    static_assert(kMaxTiles * kTileTokens * kUsualStreams <= kThreads);
    const int slot = thread() / kUsualStreams;
    const int i = thread() % kUsualStreams;
    if (slot >= group.tiles() * kTileTokens) return;
    const int64_t at = int64_t{group.first + min(slot, group.tokens - 1)} * kUsualStreams + i;
    const Words comb_mix = gpu::load(p_.comb_mix + at * kUsualStreams);
    shared_.usual.mixes[slot][kUsualStreams][i] = p_.post_mix[at];
    SENNIT_UNROLL
    for (int j = 0; j < kUsualStreams; ++j) shared_.usual.mixes[slot][j][i] = __uint_as_float(comb_mix[j]);
  }

  const Params& p_;
  Mixing& shared_;
  int thread_ = thread();
  typename Piece<F>::Inputs inputs_ = {};
  Weights weights_[kOwnShares * kHalf * kBands];
};

// Any other shape. Warps read R back from memory, and the weights too, one band of fn after another.
template <class F>
class AnyMixer {
 public:
  SENNIT_DEVICE AnyMixer(const Params& p, const Group& /*group*/, const Patch& /*first*/, Shared& shared)
      : p_(p), shared_(shared.mixing) {}

  SENNIT_DEVICE void start_panel(int /*first_column*/) const {}

  // An absent stream adds -0, which changes nothing.
  SENNIT_DEVICE void make_rows(const Patch& at, const Patch& /*next*/, bool /*more*/) const {
    const Params& p = gpu::afresh(p_);
    const Piece<F> piece = own_piece<F>(p, at, thread());
    if (p.source == Source::kResidual || !piece.present()) return;
    const int n = p.streams;
    const bool mixes = p.source == Source::kMix;
    typename Piece<F>::Inputs inputs = {};
    inputs[kMaxStreams] = piece.load_x();
    SENNIT_UNROLL
    for (int i = 0; i < kMaxStreams; ++i) {
      if (i < gpu::afresh(mixes ? n : 0))
        inputs[i] = piece.load(p.residual, gpu::afresh(i), gpu::evict_first());
    }
    SENNIT_NO_UNROLL
    for (int j = 0; j < n; ++j) {
      Words row = inputs[kMaxStreams];
      if (mixes) {
        const int count = gpu::afresh(n);
        const float* column = p.comb_mix + (piece.token() * (n * n) + j);
        float factors[kMaxStreams + 1];
        factors[kMaxStreams] = p.post_mix[piece.token() * n + j];
        SENNIT_UNROLL
        for (int i = 0; i < kMaxStreams; ++i) factors[i] = i < count ? column[i * count] : -0.0F;
        row = Piece<F>::mixed(inputs, [&](int i) { return factors[i]; });
      }
      piece.store(j, row);
    }
  }

  SENNIT_DEVICE void project(const Patch& at) const {
    SENNIT_NO_UNROLL
    for (int share = static_cast<int>(gpu::uniform(thread() / kLanes)); share < kShares; share += kWarps) {
      SENNIT_NO_UNROLL
      for (int band = 0; band * kBandRows < p_.outputs; ++band) project(gpu::afresh(p_), at, share, band);
    }
  }

 private:
  SENNIT_DEVICE void project(const Params& p, const Patch& at, int share, int band) const {
    const int half = ceil_div(p.streams, 2);
    const int first_stream = share / kPanelSteps * half;
    const int first_column = at.first_column + share % kPanelSteps * F::kStepColumns;
    Tile products{};
    Tile squares{};
    SENNIT_NO_UNROLL
    for (int stream = first_stream; stream < min(first_stream + half, p.streams); ++stream) {
      Operand rows;
      SENNIT_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const Piece<F> piece(p, at.first_token + Operand::line(i),
                             first_column + Operand::part(i) * kVector<typename F::Element>);
        rows.pieces[i] = piece.load(p.rows(), stream);
      }
      const auto weights = Factors<F>::weights(p, first_column, stream, band);
      const auto terms = Factors<F>::rows(rows);
      Factors<F>::add_product(p, products, terms, weights);
      if (band == 0) Factors<F>::add_product(p, squares, terms, terms);
    }
    const int count = most_sums(p.streams);
    float* sums = &shared_.share_sums[share * kTileTokens * count];
    keep_products(sums, count, band, products);
    if (band == 0) keep_squares(sums, count, squares);
  }

  const Params& p_;
  Mixing& shared_;
};

// A slice's first panel leaves its sums in shared memory, and its last puts the total in the workspace.
SENNIT_DEVICE void add_shares(const Group& group, int tile, bool first, bool last, float* totals,
                              Mixing& shared) {
  using Quad = gpu::Vector<float, 4>;
  const int pitch = kTileTokens * group.sums / 4;
  const int count = min(pitch, group.slice_floats() / 4 - tile * pitch);
  SENNIT_NO_UNROLL
  for (int i = thread(); i < count; i += kThreads) {
    const auto add = [](Quad& sum, const Quad& term) {
      SENNIT_UNROLL
      for (int k = 0; k < 4; ++k) sum[k] += term[k];
    };
    const auto* shares = reinterpret_cast<const Quad*>(shared.share_sums) + i;
    Quad sum = shares[0];
    SENNIT_UNROLL
    for (int share = 1; share < kShares; ++share) add(sum, shares[share * pitch]);
    Quad& kept = reinterpret_cast<Quad*>(shared.panel_sums)[tile * pitch + i];
    if (!first) add(sum, kept);
    if (last) gpu::store(totals + (tile * pitch + i) * 4, sum);
    if (!last) kept = sum;
  }
}

template <class Mixer, class F>
SENNIT_DEVICE void mix_slice(const Arguments& a, const Group& group, int slice, Shared& shared) {
  constexpr int kPanelColumns = kPanelSteps * F::kStepColumns;
  const Params& p = a.call;
  const int first_column = slice * a.schedule.slice_panels * kPanelColumns;
  const int end = min(first_column + a.schedule.slice_panels * kPanelColumns, p.hidden);
  Patch at{group.first, first_column, 0};
  Mixer mixer(p, group, at, shared);
  SENNIT_NO_UNROLL
  while (at.first_column < end) {
    mixer.start_panel(at.first_column);
    if (at.first_column == first_column) __syncthreads();
    const bool last = at.first_column + kPanelColumns >= end;
    SENNIT_NO_UNROLL
    for (bool more = true; more;) {
      more = at.tile + 1 < group.tiles();
      const Patch next = more ? Patch{at.first_token + kTileTokens, at.first_column, at.tile + 1}
                              : Patch{group.first, at.first_column + kPanelColumns, 0};
      mixer.make_rows(at, next, more || !last);
      if (p.fn != nullptr) {
        __syncthreads();
        mixer.project(at);
        __syncthreads();
        add_shares(group, at.tile, at.first_column == first_column, last,
                   group.workspace + slice * group.slice_floats(), shared.mixing);
      }
      at = next;
    }
  }
}

}  // namespace sennit::mhc::portable
