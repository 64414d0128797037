// MXFP4 weights for a wgmma, which takes nothing narrower than FP8.
//
// An e2m1 value times 2^d is a normal e4m3 number for d from -5 to 6. So scales that lie within 2^11 of the
// largest go into the values, and only the largest is left for the promotion. Each step of each box takes the
// first Promotion for which that holds: over the box, over each weight's four groups, or over one group. None
// rounds anything.
#pragma once

#include "ops/grouped/sm90/shared.cuh"

namespace sennit::grouped::sm90 {

inline constexpr uint32_t kHeadroom = 6;  // the d of an offset of zero
inline constexpr uint32_t kMostOffset = 11;

// A box's e8m0 codes of one step. Lane l has, in word g, those of group g for weights 4l to 4l + 3.
struct BoxCodes {
  gpu::Words groups;

  struct Folded {
    Promotion promotion;
    float factor;  // of the whole box
  };

  // By the whole warp.
  SENNIT_DEVICE Folded fold(bool may_fold, Exponents& to) const {
    const uint32_t largest = max(__reduce_max_sync(gpu::kAllLanes, top_byte<true>()), kLeastCode);
    const uint32_t least = __reduce_min_sync(gpu::kAllLanes, top_byte<false>());
    if (may_fold && largest - least <= kMostOffset && largest != kNanCode) {
      publish_offsets(largest * kOnes, to);
      return {Promotion::kFolded, ue8m0_value(largest - kHeadroom)};
    }
    const uint32_t of_weights = largest_of_each_weight();
    reinterpret_cast<uint32_t*>(to.largest)[gpu::lane()] = of_weights;
    const bool is_far = gpu::lanes_any(publish_offsets(of_weights, to));
    return {may_fold && !is_far && largest != kNanCode ? Promotion::kByWeight : Promotion::kByGroup, 1};
  }

 private:
  static constexpr uint32_t kOnes = 0x01010101;
  static constexpr uint32_t kLeastCode = kHeadroom + 1;  // whose factor is a normal number
  static constexpr uint32_t kNanCode = 255;

  // The extreme of all 16 bytes. The hardware compares halves of words, in which the upper byte decides.
  template <bool kLargest>
  SENNIT_DEVICE uint32_t top_byte() const {
    const auto extreme = [](uint32_t a, uint32_t b, uint32_t c) {
      return kLargest ? __vimax3_u16x2(a, b, c) : __vimin3_u16x2(a, b, c);
    };
    uint32_t halves = groups[0];
    SENNIT_UNROLL
    for (const uint32_t word : groups.values) halves = extreme(halves, word, word * 256);
    return extreme(halves, halves, halves * 65536) >> 24U;
  }

  // Likewise byte by byte, and at least kLeastCode.
  SENNIT_DEVICE uint32_t largest_of_each_weight() const {
    const auto of_upper_bytes = [&](uint32_t factor) {
      return __vimax3_u16x2(__vimax3_u16x2(groups[0] * factor, groups[1] * factor, groups[2] * factor),
                            groups[3] * factor, kLeastCode * kOnes);
    };
    return __byte_perm(of_upper_bytes(256), of_upper_bytes(1), 0x7351);
  }

  // Returns whether any is over kMostOffset.
  SENNIT_DEVICE bool publish_offsets(uint32_t largest, Exponents& to) const {
    uint32_t seen = 0;
    SENNIT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t offsets = largest - groups[group];
      reinterpret_cast<uint32_t*>(to.offsets[group])[gpu::lane()] = offsets;
      seen |= offsets | (offsets + (15 - kMostOffset) * kOnes);
    }
    return (seen & 0xF0F0F0F0U) != 0;
  }
};

// The eight magnitudes of e2m1 in e4m3, whose exponent starts at bit 3.
SENNIT_DEVICE uint2 magnitudes_at(uint32_t offset) {
  return {0x6C686000U - offset * 0x08080800U, 0x7C787470U - offset * 0x08080808U};
}

// Eight codes as e4m3. __byte_perm would mask each selector again.
SENNIT_DEVICE uint2 widen(uint32_t codes, uint2 magnitudes) {
  const auto four = [&](uint32_t selector, uint32_t sign_selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(magnitudes.x), "r"(magnitudes.y), "r"(selector));
    return bytes | (__byte_perm(codes * 16, codes, sign_selector) & 0x80808080U);
  };
  const uint32_t selectors = codes & 0x77777777U;
  return {four(selectors, 0x5140), four(selectors >> 16U, 0x7362)};
}

}  // namespace sennit::grouped::sm90
