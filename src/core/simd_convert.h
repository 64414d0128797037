// Conversions of runs of values, for one instruction set. Include it as simd.h says of a kernel.
#pragma once

#include "core/host_device.h"
#include "core/simd.h"

namespace sennit::simd {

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

}  // namespace sennit::simd
