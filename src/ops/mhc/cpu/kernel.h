// The boundary on the CPU, for one instruction set and one element type.
//
// A block's tokens share the loads of fn and nothing else. Each token's sums run in an order that
// n and H alone fix, so its bits do not depend on T, on its row or on the number of threads.
#pragma once

#include "ops/mhc/cpu/block.h"

namespace sennit::mhc::cpu {

template <class Isa, class Element>
class Kernel {
 public:
  static void run(const Params& p, int first, int count, Scratch& scratch) {
    for (int token = first; token < first + count; ++token) {
      if (p.source == Source::kMix) mix(p, token, x_of(p, token, scratch));
      if (p.source == Source::kExpand) expand(p, token);
    }
    if (p.fn == nullptr) return;
    project(p, first, count, scratch);
    float* row = scratch.collapsed.get();
    for (int t = 0; t < count; ++t) {
      float products[kMaxOutputs];
      float weights[kMaxStreams];
      for (int o = 0; o < p.outputs; ++o) products[o] = static_cast<float>(scratch.products[t][o]);
      finish_mixes(p, first + t, products, static_cast<float>(scratch.squares[t]), weights);
      collapse(p, first + t, weights, row);
      if (p.norm_weight != nullptr) normalize_row(p, row);
      if (p.y != nullptr) convert(row, p.hidden, static_cast<Element*>(p.y) + offset(p, first + t));
      if (p.quant != Quant::kNone) quantize(p, first + t, row);
    }
  }

  // The sums of step 2, a panel at a time. Panels are added in double, so the error does not grow with H.
  static void project(const Params& p, int first, int count, Scratch& scratch) {
    const int width = p.streams * p.hidden;
    const Element* rows = static_cast<const Element*>(p.rows()) + int64_t{first} * width;
    std::memset(scratch.products, 0, sizeof scratch.products[0] * count);
    std::memset(scratch.squares, 0, sizeof scratch.squares);
    for (int start = 0; start < width; start += kPanelColumns) {
      const int columns = std::min(kPanelColumns, width - start);
      for (int t = 0; t < count; ++t) {
        const Element* from = rows + int64_t{t} * width + start;
        const Element* next = from + (start + 2 * kPanelColumns <= width ? kPanelColumns : 0);
        for (int c = 0; c < columns; c += kLanes) {
          __builtin_prefetch(next + c, 0, 2);  // a panel's rows are too short for the hardware to follow
          Isa::store(&scratch.panel[t][c], load(from + c, columns - c));
        }
        scratch.squares[t] += sum_of_squares(scratch.panel[t], columns);
      }
      for (int output = 0; output < p.outputs; output += kTileOutputs) {
        const float* fn[kTileOutputs];  // a short last tile repeats a row, into sums that nothing reads
        for (int o = 0; o < kTileOutputs; ++o) {
          fn[o] = p.fn + int64_t{std::min(output + o, p.outputs - 1)} * width + start;
        }
        int t = 0;
        for (; t + kTileTokens <= count; t += kTileTokens) tile<kTileTokens>(fn, columns, t, output, scratch);
        for (; t < count; ++t) tile<1>(fn, columns, t, output, scratch);
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  // A tile's sums and operands fill the registers: 32 of them with AVX-512, and 16 otherwise.
  static constexpr int kTileOutputs = kLanes == 16 ? kMostTileOutputs : kMostTileOutputs / 2;

  static int64_t offset(const Params& p, int64_t row) { return row * p.hidden; }

  // One vector, of which only `left` elements may exist. Missing ones load as zero.
  template <class T>
  [[gnu::always_inline]] static Floats load(const T* from, int left) {
    if (left >= kLanes) [[likely]] {
      return Isa::load(from);
    }
    T padded[kLanes]{};
    for (int i = 0; i < left; ++i) padded[i] = from[i];
    return Isa::load(padded);
  }

  template <class T>
  [[gnu::always_inline]] static void store(T* to, Floats value, int left) {
    if (left >= kLanes) [[likely]] {
      return Isa::store(to, value);
    }
    T padded[kLanes];
    Isa::store(padded, value);
    for (int i = 0; i < left; ++i) to[i] = padded[i];
  }

  static void convert(const float* from, int count, Element* to) {
    for (int i = 0; i < count; i += kLanes) store(to + i, Isa::load(from + i), count - i);
  }

  // Of at most kPanelColumns values that are padded to whole vectors.
  static float sum_of_squares(const float* values, int count) {
    Floats sums[2]{};  // two chains, for latency
    for (int i = 0; i < count; i += kLanes) {
      const Floats value = Isa::load(values + i);
      const Floats sum = Isa::multiply_add(value, value, sums[0]);
      sums[0] = sums[1];
      sums[1] = sum;
    }
    return Isa::sum(sums[0] + sums[1]);
  }

  // Fused on every processor, so that a sum of terms has the bits of the experts' own.
  static Floats add_term(float share, Floats values, Floats sums) {
    if constexpr (std::is_same_v<Isa, simd::Plain>) {
      for (int i = 0; i < kLanes; ++i) sums[i] = __builtin_fmaf(share, values[i], sums[i]);
      return sums;
    } else {
      return Isa::multiply_add(Isa::splat(share), values, sums);
    }
  }

  static const Element* x_of(const Params& p, int64_t token, Scratch& scratch) {
    if (p.x_shares == nullptr) return static_cast<const Element*>(p.x) + offset(p, token);
    const int hidden = p.hidden;
    const BFloat16* values = static_cast<const BFloat16*>(p.x) + offset(p, token * p.terms);
    const float* shares = p.x_shares + token * p.terms;
    auto* x = reinterpret_cast<Element*>(scratch.summed.get());
    for (int h = 0; h < hidden; h += kLanes) {
      Floats sums{};
      for (int i = 0; i < p.terms; ++i) {
        if (shares[i] != 0) sums = add_term(shares[i], load(values + (i * hidden + h), hidden - h), sums);
      }
      store(x + h, sums, hidden - h);
    }
    return x;
  }

  // Step 1. It loads a vector of every stream before it stores any, so it may work in place.
  template <int kN = kMaxStreams>
  static void mix(const Params& p, int64_t token, const Element* x) {
    if constexpr (kN > 1) {
      if (p.streams < kN) return mix<kN - 1>(p, token, x);
    }
    const int hidden = p.hidden;
    const Element* residual = static_cast<const Element*>(p.residual) + offset(p, token * kN);
    Element* rows = static_cast<Element*>(p.new_residual) + offset(p, token * kN);
    Floats post[kN];
    Floats comb[kN][kN];
    for (int j = 0; j < kN; ++j) post[j] = Isa::splat(p.post_mix[token * kN + j]);
    for (int i = 0; i < kN * kN; ++i) comb[i / kN][i % kN] = Isa::splat(p.comb_mix[token * kN * kN + i]);
    for (int h = 0; h < hidden; h += kLanes) {
      const Floats layer = load(x + h, hidden - h);
      Floats sums[kN];
      for (int j = 0; j < kN; ++j) sums[j] = post[j] * layer;
      for (int i = 0; i < kN; ++i) {
        const Floats stream = load(residual + (i * hidden + h), hidden - h);
        for (int j = 0; j < kN; ++j) sums[j] = Isa::multiply_add(comb[i][j], stream, sums[j]);
      }
      for (int j = 0; j < kN; ++j) store(rows + (j * hidden + h), sums[j], hidden - h);
    }
  }

  static void expand(const Params& p, int64_t token) {
    for (int j = 0; j < p.streams; ++j) {
      std::memcpy(static_cast<Element*>(p.new_residual) + offset(p, token * p.streams + j),
                  static_cast<const Element*>(p.x) + offset(p, token), sizeof(Element) * p.hidden);
    }
  }

  template <int kTokens>
  static void tile(const float* const* fn, int columns, int token, int output, Scratch& scratch) {
    Floats sums[kTokens][kTileOutputs]{};
    int c = 0;
    for (; c + kLanes <= columns; c += kLanes) accumulate(fn, scratch.panel + token, c, kLanes, sums);
    if (c < columns) accumulate(fn, scratch.panel + token, c, columns - c, sums);
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kTileOutputs; ++i) {
      const int t = i / kTileOutputs;
      const int o = i % kTileOutputs;
      scratch.products[token + t][output + o] += Isa::sum(sums[t][o]);
    }
  }

  template <int kTokens>
  [[gnu::always_inline]] static void accumulate(const float* const* fn, const float (*panel)[kPanelPitch],
                                                int column, int left, Floats (&sums)[kTokens][kTileOutputs]) {
    Floats weights[kTileOutputs];
#pragma GCC unroll 6
    for (int o = 0; o < kTileOutputs; ++o) weights[o] = load(fn[o] + column, left);
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      const Floats values = Isa::load(&panel[t][column]);
#pragma GCC unroll 6
      for (int o = 0; o < kTileOutputs; ++o) sums[t][o] = Isa::multiply_add(weights[o], values, sums[t][o]);
    }
  }

  // Step 5, up to u.
  template <int kN = kMaxStreams>
  static void collapse(const Params& p, int64_t token, const float* weights, float* u) {
    if constexpr (kN > 1) {
      if (p.streams < kN) return collapse<kN - 1>(p, token, weights, u);
    }
    const int hidden = p.hidden;
    const Element* rows = static_cast<const Element*>(p.rows()) + offset(p, token * kN);
    Floats w[kN];
    for (int j = 0; j < kN; ++j) w[j] = Isa::splat(weights[j]);
    for (int h = 0; h < hidden; h += kLanes) {
      Floats sum = w[0] * load(rows + h, hidden - h);
      for (int j = 1; j < kN; ++j)
        sum = Isa::multiply_add(w[j], load(rows + (j * hidden + h), hidden - h), sum);
      Isa::store(u + h, Isa::template round<Element>(sum));
    }
  }

  // The rest of step 5: u becomes y.
  static void normalize_row(const Params& p, float* row) {
    double squares = 0;
    for (int h = 0; h < p.hidden; h += kPanelColumns) {
      squares += sum_of_squares(row + h, std::min(kPanelColumns, p.hidden - h));
    }
    const float factor = inverse_rms(static_cast<float>(squares), p.hidden, p.norm_eps) * p.norm_scale;
    if (p.norm_type == Type::kFloat32) {
      weigh(static_cast<const float*>(p.norm_weight), factor, p.hidden, row);
    } else {
      weigh(static_cast<const Element*>(p.norm_weight), factor, p.hidden, row);
    }
  }

  template <class Weight>
  static void weigh(const Weight* weight, float factor, int hidden, float* row) {
    for (int h = 0; h < hidden; h += kLanes) {
      const Floats y = Isa::load(row + h) * factor * load(weight + h, hidden - h);
      Isa::store(row + h, Isa::template round<Element>(y));
    }
  }

  // Step 6. The row's padding is zero or NaN, so a short group's largest magnitude ignores it.
  static void quantize(const Params& p, int token, const float* y) {
    if (is_fnuz(p.fp8_type)) return quantize_to<E4m3Fnuz>(p, token, y);
    quantize_to<E4m3>(p, token, y);
  }

  template <Fp8 T>
  static void quantize_to(const Params& p, int token, const float* y) {
    const int size = group_size(p.quant);
    T* bytes = reinterpret_cast<T*>(p.y_fp8) + offset(p, token);
    for (int group = 0; group * size < p.hidden; ++group) {
      const int end = std::min((group + 1) * size, p.hidden);
      Floats largest{};
      for (int h = group * size; h < end; h += kLanes)
        largest = Isa::max_magnitude(largest, Isa::load(y + h));
      const float factor = emit_scale(p, token, group, Isa::max(largest), true);
      for (int h = group * size; h < end; h += kLanes) store(bytes + h, Isa::load(y + h) * factor, end - h);
    }
  }
};

template <class Isa>
void run_block(const Params& p, int first, int count, Scratch& scratch) {
  if (p.type == Type::kBFloat16) return Kernel<Isa, BFloat16>::run(p, first, count, scratch);
  if (p.type == Type::kFloat16) return Kernel<Isa, Float16>::run(p, first, count, scratch);
  Kernel<Isa, float>::run(p, first, count, scratch);
}

}  // namespace sennit::mhc::cpu
