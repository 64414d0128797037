// The CPU's routines, for one instruction set.
#pragma once

#include "ops/mhc/cpu/kernel.h"
#include "ops/mhc_backward/cpu/routines.h"

namespace sennit::mhc::backward {

template <class Isa>
class Vectorised {
 public:
  static const Routines& routines() {
    static constexpr Routines kRoutines{project, widen, narrow, multiply, dot, add_product};
    return kRoutines;
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;

  static void project(const mhc::Params& p, int first, int count, cpu::Scratch& scratch) {
    if (p.type == Type::kBFloat16) return cpu::Kernel<Isa, BFloat16>::project(p, first, count, scratch);
    if (p.type == Type::kFloat16) return cpu::Kernel<Isa, Float16>::project(p, first, count, scratch);
    cpu::Kernel<Isa, float>::project(p, first, count, scratch);
  }

  template <class From, class To>
  static void convert(const From* from, int count, To* to) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) Isa::store(to + i, Isa::load(from + i));
    for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
  }

  static void widen(Type type, const void* from, int64_t at, int count, float* to) {
    if (type == Type::kBFloat16) return convert(static_cast<const BFloat16*>(from) + at, count, to);
    if (type == Type::kFloat16) return convert(static_cast<const Float16*>(from) + at, count, to);
    convert(static_cast<const float*>(from) + at, count, to);
  }

  static void narrow(Type type, const float* from, int count, void* to, int64_t at) {
    if (type == Type::kBFloat16) return convert(from, count, static_cast<BFloat16*>(to) + at);
    if (type == Type::kFloat16) return convert(from, count, static_cast<Float16*>(to) + at);
    convert(from, count, static_cast<float*>(to) + at);
  }

  static void multiply(const float* by, int count, float* values) {
    for (int i = 0; i < count; ++i) values[i] *= by[i];
  }

  static float dot(const float* a, const float* b, int count) {
    Floats sums[2]{};  // two chains, for latency
    int i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      sums[0] = Isa::multiply_add(Isa::load(a + i), Isa::load(b + i), sums[0]);
      sums[1] = Isa::multiply_add(Isa::load(a + i + kLanes), Isa::load(b + i + kLanes), sums[1]);
    }
    float sum = Isa::sum(sums[0] + sums[1]);
    for (; i < count; ++i) sum += a[i] * b[i];
    return sum;
  }

  static void add_product(const Product& p) {
    constexpr int kRows = 4;
    int row = 0;
    for (; row + kRows <= p.rows; row += kRows) add_rows<kRows>(p, row);
    for (; row < p.rows; ++row) add_rows<1>(p, row);
  }

  template <int kRows>
  static void add_rows(const Product& given, int row) {
    const Product p = given;  // which the stores below cannot be taken to change
    const float* a = p.a + row * p.a_stride;
    float* sum = p.sum + row * p.sum_stride;
    int c = 0;
    for (; c + 2 * kLanes <= p.columns; c += 2 * kLanes) {
      Floats terms[2 * kRows]{};
      for (int k = 0; k < p.depth; ++k) {
        const float* b = p.b + k * p.b_stride + c;
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kRows; ++i) {
          const Floats factor = Isa::splat(a[i / 2 * p.a_stride + k * p.a_step]);
          terms[i] = Isa::multiply_add(factor, Isa::load(b + i % 2 * kLanes), terms[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kRows; ++i) {
        float* to = sum + i / 2 * p.sum_stride + c + i % 2 * kLanes;
        Isa::store(to, Isa::load(to) + terms[i]);
      }
    }
    for (; c < p.columns; ++c) {
      for (int r = 0; r < kRows; ++r) {
        float term = 0;
        for (int k = 0; k < p.depth; ++k) term += a[r * p.a_stride + k * p.a_step] * p.b[k * p.b_stride + c];
        sum[r * p.sum_stride + c] += term;
      }
    }
  }
};

}  // namespace sennit::mhc::backward
