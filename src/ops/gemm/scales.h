// The scales of a GEMM's operands, in every type and block. A line is a row of a or a column of b.
#pragma once

#include "core/fp8_scale.h"

namespace sennit::gemm {

// The least of K that has a scale of its own.
inline constexpr int kGroup = 32;

// The lines, and the length of K, that share a scale.
struct ScaleBlock {
  static constexpr int kWhole = 30;  // no size is larger

  int32_t lines_log2;
  int32_t depth_log2;

  constexpr bool operator==(const ScaleBlock&) const = default;
};

inline constexpr ScaleBlock kPerTensor{ScaleBlock::kWhole, ScaleBlock::kWhole};
inline constexpr ScaleBlock kPerLine{0, ScaleBlock::kWhole};
inline constexpr ScaleBlock k1x128{0, 7};
inline constexpr ScaleBlock k1x32{0, 5};
inline constexpr ScaleBlock k128x128{7, 7};
inline constexpr ScaleBlock k32x32{5, 5};

struct ScaleFormat {
  Type type = Type::kFloat32;  // or e8m0
  ScaleBlock block = kPerTensor;
};

SENNIT_INLINE constexpr int scale_bytes(Type type) { return type == Type::kE8m0 ? 1 : 4; }

// Its bits, for decode_scale.
SENNIT_INLINE uint32_t load_scale(const void* from, Type type) {
  if (type == Type::kE8m0) return *static_cast<const uint8_t*>(from);
  return bits_as<uint32_t>(float{*static_cast<const float*>(from)});
}

SENNIT_INLINE float decode_scale(uint32_t bits, Type type) {
  if (type != Type::kE8m0) return bits_as<float>(bits);
  // The first code is 2^-127, which is subnormal in fp32. The last is NaN, which infinity times zero gives.
  const uint32_t shifted = bits << 23U;
  const auto value = bits_as<float>(shifted > 1U << 22U ? shifted : 1U << 22U);
  return value * 0.0F + value;
}

// One line's scales along K. Loading and decoding are apart, so that a kernel need not wait between them.
class LineScales {
 public:
  // `first` and `stride` are in elements. With null data every scale is 1.
  SENNIT_INLINE LineScales(const void* data, int64_t first, int64_t stride, ScaleFormat format)
      : data_(data), first_(first), stride_(stride), format_(format) {}

  // Only where there are data.
  [[nodiscard]] SENNIT_INLINE const void* address(int k) const {
    return static_cast<const uint8_t*>(data_) + index(k) * scale_bytes(format_.type);
  }

  [[nodiscard]] SENNIT_INLINE uint32_t load(int k) const {
    const int64_t at = index(k);
    if (format_.type == Type::kE8m0) return data_ != nullptr ? static_cast<const uint8_t*>(data_)[at] : 127;
    return bits_as<uint32_t>(float{data_ != nullptr ? static_cast<const float*>(data_)[at] : 1.0F});
  }

  [[nodiscard]] SENNIT_INLINE float decode(uint32_t bits) const { return decode_scale(bits, format_.type); }

  [[nodiscard]] SENNIT_INLINE float at(int k) const { return decode(load(k)); }

  // These scales if `applies`, and else ones.
  [[nodiscard]] SENNIT_INLINE LineScales only_if(bool applies) const {
    return {applies ? data_ : nullptr, first_, stride_, format_};
  }

 private:
  [[nodiscard]] SENNIT_INLINE int64_t index(int k) const {
    return first_ + (k >> format_.block.depth_log2) * stride_;
  }

  const void* data_;
  int64_t first_;
  int64_t stride_;
  ScaleFormat format_;
};

}  // namespace sennit::gemm
