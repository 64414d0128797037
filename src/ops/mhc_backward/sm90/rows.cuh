// The second Hopper pass: the gradient of R, which never leaves the registers, and all that follows from it.
#pragma once

#include "gpu/mma_8x8.cuh"
#include "ops/mhc_backward/sm90/tiles.cuh"

namespace sennit::mhc::backward {

// Without kCollapses it is post's: the gradient of R is grad_new_residual, and there are no weights.
//
// The products with fn take a warp's columns eight at a time: the same pair from each of a token's four
// lanes. Their operands are rounded to bf16, as R and the results are.
template <bool kCollapses>
class RowsPass {
 public:
  SENNIT_DEVICE RowsPass(const Arguments& a, const WorkUnit& unit, RowsShared& shared)
      : a_(a), g_(a.gradients), p_(a.gradients.call), unit_(unit), shared_(shared) {}

  SENNIT_DEVICE void load(int step, int index) {
    RowsShared::Stage& stage = shared_.stages[index];
    const int token = unit_.copied_token(step);
    const gpu::CachePolicy policy = gpu::evict_normal();  // evict-first is 2 to 4% slower here
    unit_.load_rows<kStreams>(stage.inputs, p_.residual, token, policy);
    unit_.load_rows<1>(stage.inputs + kStreams, p_.x, token, policy);
    unit_.load_rows<kStreams>(stage.upstream, g_.new_residual, token, policy);
    if (kCollapses) unit_.load_rows<1>(stage.upstream + kStreams, g_.y, token, policy);
    load_coefficients(token, stage.tokens[threadIdx.x / gpu::kLanes]);
  }

  // They stay in shared memory: the registers are full. Returns this lane's part of
  // the norm's weight.
  SENNIT_DEVICE const Quad* load_weights() const {
    if (p_.source != Source::kMix) set_copying_mixes();
    if (kCollapses) load_fn();
    float* own = shared_.norm_weight + own_column();
    if (own_row() == 0) store_floats(own, load_norm_weight(p_, unit_.column()));
    return reinterpret_cast<const Quad*>(own);
  }

  SENNIT_DEVICE void compute(const Quad* norm_weight, int step, int index) {
    const RowsShared::Stage& stage = shared_.stages[index];
    const int token = unit_.first_token(step) + own_row();
    Words inputs[kStreams + 1];
    Quad mixes[kStreams + 1];
    SENNIT_UNROLL
    for (int i = 0; i <= kStreams; ++i) {
      inputs[i] = own_words(stage.inputs[i]);
      mixes[i] = *reinterpret_cast<const Quad*>(stage.tokens[own_row()].mixes[i]);
    }
    float gradient[kStreams][kVector];
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const Words given = own_words(stage.upstream[j]);
      SENNIT_UNROLL
      for (int k = 0; k < kVector; ++k) gradient[j][k] = gpu::bf16_at(given, k);
    }
    if constexpr (kCollapses) {
      Words rows[kStreams];
      sm90::mix_streams(inputs, mixes, rows);
      const Factors<kStreams>& factors = stage.tokens[own_row()].factors;
      differentiate_collapse(factors, rows, own_words(stage.upstream[kStreams]), norm_weight,
                             token < p_.tokens, gradient);
      differentiate_products(factors, rows, token < p_.tokens, gradient);
    }
    if (token < p_.tokens) store_inputs(token, mixes, gradient);
    if (g_.wants_mixes()) differentiate_mixes(step, stage, gradient);
  }

  SENNIT_DEVICE void flush(int step) {
    const int slot = static_cast<int>(threadIdx.x / (kStreams + 1));
    const int i = static_cast<int>(threadIdx.x % (kStreams + 1));
    const int token = unit_.first_token(step) + slot;
    if (slot >= kTileTokens || token >= p_.tokens || !g_.wants_mixes()) return;
    const int64_t part = int64_t{unit_.slice()} * p_.tokens + token;
    Quad* to = i == kStreams ? reinterpret_cast<Quad*>(a_.post_parts) + part
                             : reinterpret_cast<Quad*>(a_.comb_parts) + part * kStreams + i;
    *to = add_up_warps<decltype(shared_.warp_dots[0][0])>(shared_.warp_dots[step % 2][0][slot][i]);
  }

  // Lanes hold alternate columns of two rows. Neighbours swap, so that each stores whole sectors of one.
  SENNIT_DEVICE void store_fn() const {
    const bool odd = own_row() % 2 != 0;
    SENNIT_UNROLL
    for (int i = 0; i < kBands * kStreams; ++i) {
      const int band = i / kStreams;
      const int j = i % kStreams;
      gpu::Vector<float, kVector> values;
      SENNIT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const float* two = &fn_sums_[pair][j / 2][band][j % 2 * 2];
        const float other = gpu::from_lane(odd ? two[0] : two[1], gpu::lane() ^ 4);
        values[2 * pair] = odd ? other : two[0];
        values[2 * pair + 1] = odd ? two[1] : other;
      }
      const int output = own_output(band) + own_row() % 2;
      const int row = (unit_.group() * p_.outputs + output) * kStreams + j;
      if (output < p_.outputs) store_floats(a_.fn_parts + row * p_.hidden + operand_column(), values);
    }
  }

  SENNIT_DEVICE void store_norm_weight() {
    SENNIT_UNROLL
    for (int i = 0; i < 3 * kVector; ++i) {
      norm_sums_[i % kVector] += gpu::from_lane(norm_sums_[i % kVector], gpu::lane() ^ (4 << i / kVector));
    }
    if (own_row() == 0) store_floats(a_.norm_parts + unit_.group() * p_.hidden + unit_.column(), norm_sums_);
  }

 private:
  using Gradient = float[kStreams][kVector];

  // In fn's operands and in its gradient, a lane has this row and the next, and every other one of the
  // eight columns from here.
  SENNIT_DEVICE static int own_output(int band) { return band * 8 + gpu::lane() % 4 * 2; }
  SENNIT_DEVICE int operand_column() const {
    return unit_.column() + (own_row() / 2 - gpu::lane() % 4) * kVector;
  }

  SENNIT_DEVICE Words& own_fn(int pair, int band) const {
    return *reinterpret_cast<Words*>(shared_.fn[pair][band][threadIdx.x]);
  }

  SENNIT_DEVICE static void store_floats(float* to, const gpu::Vector<float, kVector>& values) {
    SENNIT_UNROLL
    for (int k = 0; k < kVector; k += 4) {
      *reinterpret_cast<Quad*>(to + k) = {values[k], values[k + 1], values[k + 2], values[k + 3]};
    }
  }

  // Rows past head's last repeat it, and their factors are zero.
  SENNIT_DEVICE void load_fn() const {
    SENNIT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const int output = min(own_output(band), p_.outputs - 2);
      const float* fn = p_.fn + output * kStreams * p_.hidden + operand_column() + own_row() % 2;
      SENNIT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        Words operands;
        SENNIT_UNROLL
        for (int j = 0; j < kStreams; ++j) {
          const float* first = fn + j * p_.hidden + 2 * pair;
          operands[j] = gpu::pack_bf16(__ldg(first), __ldg(first + kStreams * p_.hidden));
        }
        own_fn(pair, band) = operands;
      }
    }
  }

  // A lane copies 16 bytes.
  SENNIT_DEVICE void load_coefficients(int64_t token, RowsShared::Coefficients& to) const {
    constexpr int kFactorQuads = sizeof(to.factors) / sizeof(Quad);
    const int row = gpu::lane() - kFactorQuads;
    const Quad* factors = static_cast<const Quad*>(a_.factors) + token * kFactorQuads + gpu::lane();
    Quad* place = reinterpret_cast<Quad*>(&to) + gpu::lane();
    if (kCollapses && row < 0) gpu::copy_async(place, factors);
    if (row >= 0 && row <= kStreams && p_.source == Source::kMix) {
      gpu::copy_async(place, sm90::mix_row(p_, token, row));
    }
  }

  // Where there is no step 1, mixes of ones and zeros copy the residual, or x, to R.
  SENNIT_DEVICE void set_copying_mixes() const {
    const int i = gpu::lane() / kStreams;
    const int j = gpu::lane() % kStreams;
    for (RowsShared::Stage& stage : shared_.stages) {
      if (i <= kStreams)
        stage.tokens[threadIdx.x / gpu::kLanes].mixes[i][j] = i == j || i == kStreams ? 1 : 0;
    }
  }

  // The terms of params.h's formula that come through u and through the norm of R.
  SENNIT_DEVICE void differentiate_collapse(const Factors<kStreams>& factors, const Words (&rows)[kStreams],
                                            const Words& grad_y, const Quad* norm_weight, bool real,
                                            Gradient& gradient) {
    const Quad weights[]{norm_weight[0], norm_weight[1]};
    const float upstream = real ? factors.upstream : 0;
    SENNIT_UNROLL
    for (int k = 0; k < kVector; ++k) {
      float u = 0;
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) u = fmaf(factors.weights[j], gpu::bf16_at(rows[j], k), u);
      const float given = upstream * gpu::bf16_at(grad_y, k);
      norm_sums_[k] = fmaf(given, u, norm_sums_[k]);
      const float of_u = fmaf(given, weights[k / 4][k % 4], factors.collapsed * u);
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        gradient[j][k] =
            fmaf(factors.weights[j], of_u, fmaf(factors.rows, gpu::bf16_at(rows[j], k), gradient[j][k]));
      }
    }
  }

  // The term that comes through fn, and fn's own gradient. A repeated token must add nothing to that.
  SENNIT_DEVICE void differentiate_products(const Factors<kStreams>& factors, const Words (&rows)[kStreams],
                                            bool real, Gradient& gradient) {
    uint32_t by_token[kBands];
    uint32_t by_output[kBands];
    SENNIT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const float2 two = *reinterpret_cast<const float2*>(&factors.products[own_output(band)]);
      by_token[band] = real ? gpu::pack_bf16(two.x, two.y) : 0;
      by_output[band] = gpu::transpose_pairs(by_token[band]);
    }
    SENNIT_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      float terms[kStreams][4]{};
      uint32_t by_column[kStreams];
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) by_column[j] = gpu::transpose_pairs(rows[j][pair]);
      SENNIT_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const Words fn = own_fn(pair, band);
        SENNIT_UNROLL
        for (int j = 0; j < kStreams; ++j) gpu::mma_bf16_k8(terms[j], by_token[band], 0, fn[j]);
        SENNIT_UNROLL
        for (int j = 0; j < kStreams; j += 2) {
          gpu::mma_bf16_k8(fn_sums_[pair][j / 2][band], by_column[j], by_column[j + 1], by_output[band]);
        }
      }
      SENNIT_UNROLL
      for (int i = 0; i < 2 * kStreams; ++i) gradient[i / 2][2 * pair + i % 2] += terms[i / 2][i % 2];
    }
  }

  // Step 1, backwards.
  SENNIT_DEVICE void store_inputs(int64_t token, const Quad (&mixes)[kStreams + 1],
                                  const Gradient& gradient) const {
    SENNIT_UNROLL
    for (int i = 0; i <= kStreams; ++i) {
      auto* tensor = static_cast<gpu::bf16*>(i < kStreams ? g_.residual : g_.x);
      if (tensor == nullptr) continue;
      float sums[kVector]{};
      SENNIT_UNROLL
      for (int j = 0; j < kStreams * kVector; ++j) {
        sums[j % kVector] =
            fmaf(mixes[i][j / kVector], gradient[j / kVector][j % kVector], sums[j % kVector]);
      }
      gpu::store(tensor + (i < kStreams ? token * kStreams + i : token) * p_.hidden + unit_.column(),
                 packed(sums));
    }
  }

  SENNIT_DEVICE void differentiate_mixes(int step, const RowsShared::Stage& stage,
                                         const Gradient& gradient) const {
    const Words rounded[kStreams]{packed(gradient[0]), packed(gradient[1]), packed(gradient[2]),
                                  packed(gradient[3])};
    SENNIT_UNROLL
    for (int i = 0; i <= kStreams; ++i) {
      const Words input = own_words(stage.inputs[i]);
      const float2 first = token_dots(rounded[0], rounded[1], input);
      const float2 second = token_dots(rounded[2], rounded[3], input);
      float* to = shared_.warp_dots[step % 2][threadIdx.x / gpu::kLanes][own_row()][i];
      if (holds_dots()) *reinterpret_cast<Quad*>(to) = {first.x, first.y, second.x, second.y};
    }
  }

  SENNIT_DEVICE static Words packed(const float (&v)[kVector]) {
    return {gpu::pack_bf16(v[0], v[1]), gpu::pack_bf16(v[2], v[3]), gpu::pack_bf16(v[4], v[5]),
            gpu::pack_bf16(v[6], v[7])};
  }

  const Arguments& a_;
  const Gradients& g_;
  const Params& p_;
  const WorkUnit& unit_;
  RowsShared& shared_;
  gpu::Vector<float, kVector> norm_sums_{};
  float fn_sums_[4][kStreams / 2][kBands][4]{};  // by pair of columns and of streams
};

}  // namespace sennit::mhc::backward
