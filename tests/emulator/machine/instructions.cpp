// AMD's instructions that span a wave, and its number formats. None of it is shared with src/.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "lane.h"

namespace emulator {
namespace {

struct Encoding {
  int bits;
  int fraction_bits;
  int bias;
  uint32_t largest;  // the code of the largest finite value
  bool has_infinity;
  bool has_negative_zero;  // else its code is the one NaN

  [[nodiscard]] uint32_t sign() const { return 1U << (bits - 1); }

  // As though exponents had no upper end.
  [[nodiscard]] double magnitude(uint32_t code) const {
    const auto exponent = static_cast<int>(code >> fraction_bits);
    const uint32_t fraction = code % (1U << fraction_bits) + (exponent > 0 ? 1U << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  }

  [[nodiscard]] float value(uint32_t code) const {
    const uint32_t rest = code % sign();
    if (!has_negative_zero && code == sign()) return NAN;
    const float beyond = has_infinity && rest == largest + 1 ? INFINITY : NAN;
    return (code < sign() ? 1.0F : -1.0F) * (rest <= largest ? static_cast<float>(magnitude(rest)) : beyond);
  }
};

// In the order of Format.
constexpr std::array<Encoding, 6> kEncodings{{{16, 7, 127, 0x7F7F, true, true},
                                              {16, 10, 15, 0x7BFF, true, true},
                                              {8, 3, 7, 0x7E, false, true},
                                              {8, 2, 15, 0x7B, true, true},
                                              {8, 3, 8, 0x7F, false, false},
                                              {8, 2, 16, 0x7F, false, false}}};

const Encoding& encoding_of(Format format) { return kEncodings[static_cast<size_t>(format)]; }

// By code.
const float* values_of(Format format) {
  static std::array<std::vector<float>, kEncodings.size()> tables;
  std::vector<float>& table = tables[static_cast<size_t>(format)];
  const Encoding& encoding = encoding_of(format);
  while (table.size() < 2 * encoding.sign()) table.push_back(encoding.value(table.size()));
  return table.data();
}

constexpr int kSide = 16;  // of a product's result
constexpr int kMostDepth = 128;

// Where an element lies. Each run of 16 lanes holds all rows of a, and all columns of b and the sums.
// The MFMA's places are those of AMD's Matrix Instruction Calculator. That ends at CDNA 3, so those of
// gfx950's deeper MFMAs and of gfx1250's WMMAs are from the register maps in AMD's rocjitsu.
struct Place {
  int lane;
  int element;
};

// The runs of lanes take turns along k, by a quarter of the depth and at most by 16.
Place operand_place(int lanes, int depth, int line, int k) {
  const int runs = lanes / kSide;
  const int length = std::min(depth / 4, 16);
  return {k / length % runs * kSide + line, k / length / runs * length + k % length};
}

// A lane holds consecutive rows: 4 after an MFMA, and 8 after a WMMA.
Place sum_place(int lanes, int row, int column) {
  const int rows = kSide * kSide / lanes;
  return {row / rows * kSide + column, row % rows};
}

using Operand = float[kMostDepth][kSide];

void gather(void* const* records, int lanes, Format format, const void* Product::* registers, Operand& to) {
  const int depth = static_cast<const Product*>(records[0])->depth;
  const float* values = values_of(format);
  const bool narrow = encoding_of(format).bits == 8;
  for (int k = 0; k < depth; ++k) {
    const auto [first_lane, element] = operand_place(lanes, depth, 0, k);
    for (int line = 0; line < kSide; ++line) {
      const void* held = static_cast<const Product*>(records[first_lane + line])->*registers;
      to[k][line] = values[narrow ? static_cast<const uint8_t*>(held)[element]
                                  : static_cast<const uint16_t*>(held)[element]];
    }
  }
}

// Every addition rounds to fp32. The hardware's own order and width of sums are not modelled.
void combine_products(void* const* records, int lanes) {
  if (std::count(records, records + lanes, nullptr) != 0) fail("a matrix instruction needs the whole wave");
  const Product& first = *static_cast<const Product*>(records[0]);
  Operand a;
  Operand b;
  gather(records, lanes, first.a_format, &Product::a, a);
  gather(records, lanes, first.b_format, &Product::b, b);
  for (int row = 0; row < kSide; ++row) {
    float sums[kSide] = {};
    for (int k = 0; k < first.depth; ++k) {
      for (int column = 0; column < kSide; ++column) sums[column] += a[k][row] * b[k][column];
    }
    const auto [first_lane, element] = sum_place(lanes, row, 0);
    for (int column = 0; column < kSide; ++column)
      static_cast<Product*>(records[first_lane + column])->sums[element] += sums[column];
  }
}

struct Read {
  uint32_t value;
  uint32_t source;
  uint32_t result;
};

void combine_reads(void* const* records, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    auto* read = static_cast<Read*>(records[lane]);
    if (read == nullptr) continue;
    // The hardware gives 0 for a lane that has ended. NVIDIA promises nothing, so this gives a NaN.
    const auto* source = static_cast<const Read*>(records[read->source % lanes]);
    read->result = source != nullptr ? source->value : UINT32_MAX;
  }
}

// Replaces each lane's word by fold(all so far, lane, word).
template <class Fold>
void combine_words(void* const* records, int lanes, Fold fold) {
  uint64_t all = 0;
  for (int lane = lanes - 1; lane >= 0; --lane) {
    if (records[lane] != nullptr) all = fold(all, lane, *static_cast<uint64_t*>(records[lane]));
  }
  for (int lane = 0; lane < lanes; ++lane) {
    if (records[lane] != nullptr) *static_cast<uint64_t*>(records[lane]) = all;
  }
}

template <auto kFold>
uint64_t fold_lanes(uint64_t word) {
  exchange([](void* const* records, int lanes) { combine_words(records, lanes, kFold); }, &word);
  return word;
}

uint64_t with_vote(uint64_t all, int lane, uint64_t vote) { return all | vote << lane; }
uint64_t lowest(uint64_t /*all*/, int /*lane*/, uint64_t word) { return word; }

}  // namespace

uint64_t ballot(bool vote) { return fold_lanes<with_vote>(vote ? 1 : 0); }

uint32_t read_first_lane(uint32_t value) { return fold_lanes<lowest>(value); }

uint32_t read_lane(uint32_t value, uint32_t source) {
  Read read{value, source, 0};
  exchange(combine_reads, &read);
  return read.result;
}

void wave_barrier() {
  exchange([](void* const* /*records*/, int /*lanes*/) {}, nullptr);
}

void multiply(Product product) { exchange(combine_products, &product); }

float from_fp8(Format format, uint8_t code) { return values_of(format)[code]; }

// To nearest even. It does not saturate: what is too large becomes infinity where there is one, or NaN.
uint8_t to_fp8(Format format, float value) {
  const Encoding& encoding = encoding_of(format);
  const float* values = values_of(format);
  const float size = std::fabs(value);
  const uint32_t sign = std::signbit(value) ? encoding.sign() : 0;
  if (std::isnan(value)) return encoding.has_negative_zero ? sign | 0x7FU : encoding.sign();
  uint32_t code = std::upper_bound(values, values + encoding.largest + 1, size) - values - 1;
  const double above = code < encoding.largest ? values[code + 1] : encoding.magnitude(code + 1);
  const double middle = (values[code] + above) / 2;
  if (size > middle || (size == middle && code % 2 == 1)) ++code;
  if (encoding.has_negative_zero) return sign | code;
  return code == 0 || code > encoding.largest ? code : sign | code;
}

}  // namespace emulator
