// The cast to FP8 on the CPU, for one instruction set.
#pragma once

#include "ops/fp8/cpu_tasks.h"

namespace sennit::fp8::cpu {

// to = from * factor. The vector and scalar conversions give the same bits.
template <class Isa, class From, class To>
void convert(const From* from, int64_t count, float factor, To* to) {
  int64_t i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) Isa::store(to + i, Isa::load(from + i) * factor);
  for (; i < count; ++i) to[i] = static_cast<To>(static_cast<float>(from[i]) * factor);
}

template <class Isa, class From>
void convert_to_fp8(const From* from, int64_t count, float factor, Type type, void* to) {
  if (type == Type::kE4m3) return convert<Isa>(from, count, factor, static_cast<E4m3*>(to));
  if (type == Type::kE5m2) return convert<Isa>(from, count, factor, static_cast<E5m2*>(to));
  if (type == Type::kE4m3Fnuz) return convert<Isa>(from, count, factor, static_cast<E4m3Fnuz*>(to));
  convert<Isa>(from, count, factor, static_cast<E5m2Fnuz*>(to));
}

template <class Isa>
class Cast {
 public:
  static float largest(const QuantizeParams& p, int64_t first, int64_t count) {
    if (p.type == Type::kBFloat16) return largest_of(static_cast<const BFloat16*>(p.x) + first, count);
    if (p.type == Type::kFloat16) return largest_of(static_cast<const Float16*>(p.x) + first, count);
    return largest_of(static_cast<const float*>(p.x) + first, count);
  }

  static void cast(const QuantizeParams& p, int64_t first, int64_t count, float factor) {
    if (p.type == Type::kBFloat16) return cast_from<BFloat16>(p, first, count, factor);
    if (p.type == Type::kFloat16) return cast_from<Float16>(p, first, count, factor);
    cast_from<float>(p, first, count, factor);
  }

  static void cast_band(const QuantizeParams& p, int64_t band) {
    const int64_t height = p.block == Block::k128x128 ? kScaleBlock : 1;
    const int64_t width = p.block == Block::kRow ? p.columns : p.block == Block::k1x32 ? 32 : kScaleBlock;
    const int64_t blocks = p.block == Block::kRow ? 1 : ceil_div(p.columns, width);
    const int64_t top = band * height;
    const int64_t bottom = std::min(top + height, p.rows);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t left = block * width;
      const int64_t count = std::min(width, p.columns - left);
      float amax = 0;
      for (int64_t row = top; row < bottom; ++row) {
        amax = std::max(amax, largest(p, row * p.columns + left, count));
      }
      const float factor = emit_scale(p, band, block, amax, true);
      for (int64_t row = top; row < bottom; ++row) cast(p, row * p.columns + left, count, factor);
    }
  }

 private:
  // Skips NaNs.
  template <class T>
  static float largest_of(const T* values, int64_t count) {
    constexpr int kLanes = Isa::kLanes;
    typename Isa::Floats chains[2]{};  // two, for latency
    int64_t i = 0;
    for (; i + 2 * int64_t{kLanes} <= count; i += 2 * int64_t{kLanes}) {
      chains[0] = Isa::max_magnitude(chains[0], Isa::load(values + i));
      chains[1] = Isa::max_magnitude(chains[1], Isa::load(values + i + kLanes));
    }
    float amax = Isa::max(Isa::max_magnitude(chains[0], chains[1]));
    for (; i < count; ++i) amax = std::max(amax, std::abs(static_cast<float>(values[i])));
    return amax;
  }

  template <class T>
  static void cast_from(const QuantizeParams& p, int64_t first, int64_t count, float factor) {
    const T* x = static_cast<const T*>(p.x) + first;
    convert_to_fp8<Isa>(x, count, factor, p.q_type, p.q + first);
  }
};

}  // namespace sennit::fp8::cpu
