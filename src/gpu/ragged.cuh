// Runs of 16 values that are cut short or not aligned, moved a value at a time and kept in registers.
#pragma once

#include "gpu/numbers.cuh"

namespace sennit::gpu {

// The first `count` values, and zeros after them. Bits is the unsigned type of a value's size.
template <class Bits>
SENNIT_DEVICE void load_ragged(const void* from, int count, Words* to) {
  constexpr int kWords = sizeof(Bits);  // that four values fill
  const auto word = [to](int i) -> uint32_t& { return to[i / 4][i % 4]; };
  SENNIT_NO_UNROLL
  for (int first = 0; first < 16; first += 4) {
    Vector<Bits, 4> four;
    SENNIT_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = first + i < count ? static_cast<const Bits*>(from)[first + i] : 0;
    // They enter at the top, and the others move down.
    SENNIT_UNROLL
    for (int i = 0; i < 3 * kWords; ++i) word(i) = word(i + kWords);
    SENNIT_UNROLL
    for (int i = 0; i < kWords; ++i) word(3 * kWords + i) = bits_as<Vector<uint32_t, kWords>>(four)[i];
  }
}

SENNIT_DEVICE Words load_ragged(const uint8_t* from, int count) {
  Words bytes{};
  load_ragged<uint8_t>(from, count, &bytes);
  return bytes;
}

SENNIT_DEVICE void store_ragged(uint8_t* to, int count, Words bytes) {
  SENNIT_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    to[i] = static_cast<uint8_t>(bytes[0]);
    SENNIT_UNROLL
    for (int word = 0; word < 4; ++word)
      bytes[word] = permute_bytes(bytes[word], bytes[(word + 1) % 4], 0x4321);
  }
}

}  // namespace sennit::gpu
