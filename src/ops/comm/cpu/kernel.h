// The CPU's sum, for any instruction set. core/simd.h says how to include it.
#pragma once

namespace sennit::comm {

template <class Simd, class T>
void sum_as(std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes) {
  const size_t count = bytes / sizeof(T);
  T* sums = reinterpret_cast<T*>(out);
  size_t i = 0;
  for (; i + Simd::kLanes <= count; i += Simd::kLanes) {
    auto total = Simd::splat(-0.0F);
    for (const uint8_t* term : terms) total += Simd::load(reinterpret_cast<const T*>(term) + i);
    Simd::store(sums + i, total);
  }
  for (; i < count; ++i) {
    float total = -0.0F;
    for (const uint8_t* term : terms) total += static_cast<float>(reinterpret_cast<const T*>(term)[i]);
    sums[i] = static_cast<T>(total);
  }
}

template <class Simd>
void sum(Type type, std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes) {
  if (type == Type::kBFloat16) return sum_as<Simd, BFloat16>(terms, out, bytes);
  if (type == Type::kFloat16) return sum_as<Simd, Float16>(terms, out, bytes);
  sum_as<Simd, float>(terms, out, bytes);
}

}  // namespace sennit::comm
