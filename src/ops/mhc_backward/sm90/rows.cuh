// The second tuned pass: the gradient of R, which never leaves the registers, and all that follows from it.
#pragma once

#include "ops/mhc_backward/sm90/tiles.cuh"

namespace sennit::mhc::backward {

// Without kCollapses it is post's: the gradient of R is grad_new_residual, and there are no weights.
//
// The products with fn take a warp's columns eight at a time: the same pair from each of a token's four
// lanes. Their operands are rounded to the precision of R and the results. For fp16 they keep
// fp32's range: by a scale where one serves a whole sum, and else as tf32.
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
  SENNIT_DEVICE const Quad* load_weights() {
    if (p_.source != Source::kMix) set_copying_mixes();
    if (kCollapses) load_fn();
    float* own = shared_.norm_weight + own_column();
    if (own_row() == 0) store_floats(own, load_norm_weight(p_, unit_.column()));
    return reinterpret_cast<const Quad*>(own);
  }

  SENNIT_DEVICE void compute(const Quad* norm_weight, int step, int index) {
    RowsShared::Stage& stage = shared_.stages[index];
    const int token = unit_.first_token(step) + own_row();
    float gradient[kStreams][kVector];
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const Words given = own_words(stage.upstream[j]);
      SENNIT_UNROLL
      for (int k = 0; k < kVector; ++k) gradient[j][k] = element(given, k);
    }
    if constexpr (kCollapses) {
      Words rows[kStreams];
      sm90::make_rows<Source::kMix>([&](int i) { return own_words(stage.inputs[i]); },
                                    [&](int i) { return own_mixes(stage, i); }, rows);
      const Factors<kStreams>& factors = stage.tokens[own_row()].factors;
      differentiate_collapse(factors, rows, own_words(stage.upstream[kStreams]), norm_weight,
                             token < p_.tokens, gradient);
      differentiate_products(stage, rows, token, gradient);
    }
    __syncwarp();  // so that the mixes are read again, and not kept in registers
    if (token < p_.tokens && unit_.is_inside()) store_inputs(token, stage, gradient);
    if (g_.wants_mixes()) differentiate_mixes(stage, gradient);
  }

  SENNIT_DEVICE void flush(int step, int index) {
    const int thread = gpu::afresh(static_cast<int>(threadIdx.x));
    const int slot = thread / (kStreams + 1);
    const int i = thread % (kStreams + 1);
    const int token = unit_.first_token(step) + slot;
    if (slot >= kTileTokens || token >= p_.tokens || !g_.wants_mixes()) return;
    const int64_t part = int64_t{unit_.slice()} * p_.tokens + token;
    Quad* to = i == kStreams ? reinterpret_cast<Quad*>(a_.post_parts) + part
                             : reinterpret_cast<Quad*>(a_.comb_parts) + part * kStreams + i;
    *to =
        add_up_warps<decltype(RowsShared::Stage::warp_dots[0])>(shared_.stages[index].warp_dots[0][slot][i]);
  }

  SENNIT_DEVICE void store_fn() const {
    SENNIT_UNROLL
    for (int i = 0; i < 2 * kBands * kStreams; ++i) {
      const int band = i / (2 * kStreams);
      const int j = i % kStreams;
      const int second = i / kStreams % 2;
      Quad alternate;
      SENNIT_UNROLL
      for (int pair = 0; pair < 4; ++pair) alternate[pair] = fn_sums_[pair][j / 2][band][j % 2 * 2 + second];
      const Quad run = to_run(alternate);
      const int output = own_output(band) + second;
      const int row = (unit_.group() * p_.outputs + output) * kStreams + j;
      if (output < p_.outputs) *reinterpret_cast<Quad*>(a_.fn_parts + row * p_.hidden + run_column()) = run;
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

  // In fn's operands and in its gradient, a lane has this row and the next, and every other one of eight
  // columns. In memory it takes a run of four instead, so that each access moves whole sectors.
  SENNIT_DEVICE static int own_output(int band) { return band * 8 + gpu::lane() % 4 * 2; }
  SENNIT_DEVICE int run_column() const { return unit_.column() - gpu::lane() % 4 * kVector + own_row() * 4; }

  // Of two lanes with the same eight columns, the even one swaps its second half for the odd one's first.
  template <class Four>
  SENNIT_DEVICE static Four trade_halves(const Four& own) {
    const bool odd = own_row() % 2 != 0;
    const auto first = gpu::from_lane_xor(odd ? own[0] : own[2], 4);
    const auto second = gpu::from_lane_xor(odd ? own[1] : own[3], 4);
    return odd ? Four{first, second, own[2], own[3]} : Four{own[0], own[1], first, second};
  }
  SENNIT_DEVICE static Quad to_run(const Quad& alternate) {
    const Quad both = trade_halves(alternate);
    return {both[0], both[2], both[1], both[3]};
  }
  SENNIT_DEVICE static Words to_alternate(const Words& run) {
    return trade_halves(Words{run[0], run[2], run[1], run[3]});
  }

  SENNIT_DEVICE static Quad own_mixes(const RowsShared::Stage& stage, int input) {
    return *reinterpret_cast<const Quad*>(stage.tokens[own_row()].mixes[input]);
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
  SENNIT_DEVICE void load_fn() {
    Quad runs[kBands][kStreams][2];
    float largest = 0;
    SENNIT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const float* fn = p_.fn + min(own_output(band), p_.outputs - 2) * kStreams * p_.hidden + run_column();
      SENNIT_UNROLL
      for (int row = 0; row < 2 * kStreams; ++row) {
        const Quad& run = runs[band][row % kStreams][row / kStreams] =
            gpu::load_vector(reinterpret_cast<const Quad*>(fn + row * p_.hidden));
        SENNIT_UNROLL
        for (int k = 0; k < 4; ++k) largest = fmaxf(largest, fabsf(run[k]));
      }
    }
    const sm90::Rescaling rescaling(kIsFp16 ? gpu::lanes_max(largest) : 0);
    fn_scale_ = rescaling.inverse;
    SENNIT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      Words operands[kStreams];
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        const Quad(&two)[2] = runs[band][j];
        SENNIT_UNROLL
        for (int k = 0; k < 4; ++k)
          operands[j][k] = sm90::pack(two[0][k] * rescaling.factor, two[1][k] * rescaling.factor);
        operands[j] = to_alternate(operands[j]);
      }
      SENNIT_UNROLL
      for (int pair = 0; pair < 4; ++pair)
        own_fn(pair, band) = {operands[0][pair], operands[1][pair], operands[2][pair], operands[3][pair]};
    }
  }

  // A lane copies 16 bytes.
  SENNIT_DEVICE void load_coefficients(int64_t token, RowsShared::Coefficients& to) const {
    constexpr int kFactorQuads = sizeof(to.factors) / sizeof(Quad);
    const int lane = gpu::afresh(gpu::lane());
    const int row = lane - kFactorQuads;
    const Quad* factors = static_cast<const Quad*>(a_.factors) + token * kFactorQuads + lane;
    Quad* place = reinterpret_cast<Quad*>(&to) + lane;
    if (kCollapses && row < 0) gpu::copy_async(place, factors);
    if (row >= 0 && row <= kStreams && p_.source == Source::kMix) {
      gpu::copy_async(place, sm90::mix_row(p_, token, row));
    }
  }

  // Where there is no step 1, mixes of ones and zeros copy the residual, or x, to R.
  SENNIT_DEVICE void set_copying_mixes() const {
    const int i = gpu::lane() / kStreams;
    const int j = gpu::lane() % kStreams;
    SENNIT_NO_UNROLL
    for (int stage = 0; stage < a_.stages; ++stage) {
      if (i <= kStreams)
        shared_.stages[stage].tokens[threadIdx.x / gpu::kLanes].mixes[i][j] = i == j || i == kStreams ? 1 : 0;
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
      for (int j = 0; j < kStreams; ++j) u = fmaf(factors.weights[j], element(rows[j], k), u);
      const float given = upstream * element(grad_y, k);
      norm_sums_[k] = fmaf(given, u, norm_sums_[k]);
      const float of_u = fmaf(given, weights[k / 4][k % 4], factors.collapsed * u);
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        gradient[j][k] =
            fmaf(factors.weights[j], of_u, fmaf(factors.rows, element(rows[j], k), gradient[j][k]));
      }
    }
  }

  // The term that comes through fn, and fn's own gradient.
  SENNIT_DEVICE void differentiate_products(const RowsShared::Stage& stage, const Words (&rows)[kStreams],
                                            int token, Gradient& gradient) {
    float2 products[kBands];
    float largest = 0;
    SENNIT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      products[band] =
          *reinterpret_cast<const float2*>(&stage.tokens[own_row()].factors.products[own_output(band)]);
      largest = fmaxf(largest, fmaxf(fabsf(products[band].x), fabsf(products[band].y)));
    }
    const sm90::Rescaling rescaling(kIsFp16 ? gpu::lanes_max<4>(largest) : 0);
    const float scale = kIsFp16 ? rescaling.inverse * fn_scale_ : 1;
    uint32_t by_token[kBands];
    uint2 by_output[kBands];
    SENNIT_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const float2 two = products[band];
      by_token[band] = token < p_.tokens ? sm90::pack(two.x * rescaling.factor, two.y * rescaling.factor) : 0;
      by_output[band] =
          kIsFp16 ? tf32_products(stage, token, band) : uint2{gpu::transpose_pairs(by_token[band])};
    }
    SENNIT_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      if (!kIsFp16) __syncwarp();  // or ptxas overlaps the pairs, and spills
      float terms[kStreams][4]{};
      uint32_t by_column[kStreams];
      SENNIT_UNROLL
      for (int j = 0; j < kStreams; ++j) by_column[j] = gpu::transpose_pairs(rows[j][pair]);
      SENNIT_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const Words fn = own_fn(pair, band);
        SENNIT_UNROLL
        for (int j = 0; j < kStreams; ++j) gpu::mma_k8<Element>(terms[j], by_token[band], 0, fn[j]);
        SENNIT_UNROLL
        for (int j = 0; j < kStreams; j += 2)
          add_to_fn(fn_sums_[pair][j / 2][band], {by_column[j], by_column[j + 1]}, by_output[band]);
      }
      SENNIT_UNROLL
      for (int i = 0; i < 2 * kStreams; ++i) {
        float& sum = gradient[i / 2][2 * pair + i % 2];
        sum = fmaf(terms[i / 2][i % 2], scale, sum);
      }
    }
  }

  // Lane 4g + q gets output g of a band for tokens 2q and 2q + 1, as a transpose would give it. A repeated
  // token must add nothing to fn's gradient.
  SENNIT_DEVICE uint2 tf32_products(const RowsShared::Stage& stage, int own_token, int band) const {
    const auto of = [&](int slot) {
      const float product = stage.tokens[slot].factors.products[band * 8 + own_row()];
      return own_token - own_row() + slot < p_.tokens ? gpu::to_tf32(product) : 0;
    };
    return {of(gpu::lane() % 4 * 2), of(gpu::lane() % 4 * 2 + 1)};
  }

  // `columns` has a pair of tokens for each of two streams.
  SENNIT_DEVICE static void add_to_fn(float (&sums)[4], const Words& columns, uint2 products) {
    if (!kIsFp16) return gpu::mma_k8<gpu::bf16>(sums, columns[0], columns[1], products.x);
    const auto wide = [&](int i) { return __float_as_uint(element(columns, i)); };
    gpu::mma_tf32(sums, {wide(0), wide(2), wide(1), wide(3)}, products.x, products.y);
  }

  // Step 1, backwards.
  SENNIT_DEVICE void store_inputs(int64_t token, const RowsShared::Stage& stage,
                                  const Gradient& gradient) const {
    SENNIT_UNROLL
    for (int i = 0; i <= kStreams; ++i) {
      auto* tensor = static_cast<Element*>(i < kStreams ? g_.residual : g_.x);
      if (tensor == nullptr) continue;
      const Quad mixes = own_mixes(stage, i);
      float sums[kVector]{};
      SENNIT_UNROLL
      for (int j = 0; j < kStreams * kVector; ++j) {
        sums[j % kVector] = fmaf(mixes[j / kVector], gradient[j / kVector][j % kVector], sums[j % kVector]);
      }
      gpu::store(tensor + (i < kStreams ? token * kStreams + i : token) * p_.hidden + unit_.column(),
                 sm90::pack(sums));
    }
  }

  SENNIT_DEVICE static void differentiate_mixes(RowsShared::Stage& stage, const Gradient& gradient) {
    const Rounded rounded[kStreams]{Rounded(gradient[0]), Rounded(gradient[1]), Rounded(gradient[2]),
                                    Rounded(gradient[3])};
    SENNIT_UNROLL
    for (int i = 0; i <= kStreams; ++i) {
      const Words input = own_words(stage.inputs[i]);
      const float2 first = token_dots(rounded[0], rounded[1], input);
      const float2 second = token_dots(rounded[2], rounded[3], input);
      float* to = stage.warp_dots[threadIdx.x / gpu::kLanes][own_row()][i];
      if (holds_dots()) *reinterpret_cast<Quad*>(to) = {first.x, first.y, second.x, second.y};
    }
  }

  const Arguments& a_;
  const Gradients& g_;
  const Params& p_;
  const WorkUnit& unit_;
  RowsShared& shared_;
  float fn_scale_ = 1;
  gpu::Vector<float, kVector> norm_sums_{};
  float fn_sums_[4][kStreams / 2][kBands][4]{};  // by pair of columns and of streams
};

}  // namespace sennit::mhc::backward
