// The GEMM on the CPU, for one instruction set.
//
// Both operands have K adjacent, so vectors run along K and nothing is transposed. A value's sums run in
// an order that K alone fixes: its bits depend on neither M, N, its place nor the number of threads.
#pragma once

#include "core/simd_convert.h"
#include "ops/gemm/cpu/tasks.h"

namespace sennit::gemm::cpu {

template <class Isa>
class Patch {
 public:
  static uint32_t multiply(const ProductParams& p, Corner corner, Scratch& scratch) {
    const Patch patch(p, corner, scratch);
    for (int r = 0; r < patch.rows_; ++r) std::ranges::fill(scratch.sums[r], 0.0F);
    for (int start = 0; start < p.k; start += kPanelDepth) patch.add_panel(start);
    return patch.finish();
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;

  Patch(const ProductParams& p, Corner corner, Scratch& scratch)
      : p_(p),
        scratch_(scratch),
        batch_(corner.batch),
        first_row_(corner.row),
        column_(corner.column),
        rows_(std::min(kPatchRows, p.batch_rows() - corner.row)),
        columns_(std::min(kPatchColumns, p.n - corner.column)),
        group_(
            std::min(kScaleBlock, 1 << std::min(p.format_a.block.depth_log2, p.format_b.block.depth_log2))) {}

  // The row of a and out that is the patch's r-th.
  [[nodiscard]] int row_at(int r) const { return (first_row_ + r) * p_.batches + batch_; }

  void add_panel(int start) const {
    const int depth = std::min(kPanelDepth, p_.k - start);
    for (int r = 0; r < rows_; ++r) load_row(row_at(r), start, depth, scratch_.a[r]);
    for (int strip = 0; strip < columns_; strip += kStripColumns) {
      // A short last tile repeats a column, into sums that nothing reads.
      const int columns = round_up(std::min(kStripColumns, columns_ - strip), kTileColumns);
      for (int c = 0; c < columns; ++c) {
        load_column(std::min(column_ + strip + c, p_.n - 1), start, depth, scratch_.b[c]);
      }
      int r = 0;
      for (; r + kTileRows <= rows_; r += kTileRows) {
        for (int c = 0; c < columns; c += kTileColumns) add_tile<kTileRows>(r, strip, c, depth);
      }
      for (; r < rows_; ++r) {
        for (int c = 0; c < columns; c += kTileColumns) add_tile<1>(r, strip, c, depth);
      }
    }
  }

  void load_row(int row, int start, int depth, Line& line) const {
    widen(p_.a + row * p_.a_stride + start, p_.a_type, depth, line.values);
    load_scales(p_.scales_of_row(row), start, depth, line);
  }

  void load_column(int column, int start, int depth, Line& line) const {
    const uint8_t* bytes = p_.b + batch_ * p_.b_batch_stride + column * p_.b_stride;
    widen(bytes + (p_.b_type == Type::kE2m1Pair ? start / 2 : start), p_.b_type, depth, line.values);
    load_scales(p_.scales_of_column(batch_, column), start, depth, line);
  }

  void load_scales(const LineScales& scales, int start, int depth, Line& line) const {
    for (int i = 0; i * group_ < depth; ++i) {
      line.scales[i] = p_.recipe == Recipe::kBlock ? scales.at(start + i * group_) : 1.0F;
    }
  }

  static void widen(const uint8_t* bytes, Type type, int count, float* to) {
    if (type == Type::kE4m3) simd::convert<Isa>(reinterpret_cast<const E4m3*>(bytes), count, 1.0F, to);
    if (type == Type::kE5m2) simd::convert<Isa>(reinterpret_cast<const E5m2*>(bytes), count, 1.0F, to);
    if (type == Type::kE4m3Fnuz)
      simd::convert<Isa>(reinterpret_cast<const E4m3Fnuz*>(bytes), count, 1.0F, to);
    if (type == Type::kE5m2Fnuz)
      simd::convert<Isa>(reinterpret_cast<const E5m2Fnuz*>(bytes), count, 1.0F, to);
    for (int i = 0; type == Type::kE2m1Pair && i < count; ++i) to[i] = e2m1_value(bytes[i / 2] >> i % 2 * 4);
    std::fill(to + count, to + round_up(count, kLanes), 0.0F);
  }

  template <int kRows>
  void add_tile(int row, int strip, int column, int depth) const {
    const Line* a = scratch_.a + row;
    const Line* b = scratch_.b + column;
    constexpr int kSums = kRows * kTileColumns;
    Floats totals[kSums]{};
    for (int block = 0; block * group_ < depth; ++block) {
      Floats sums[kSums]{};
      const int end = std::min(depth, (block + 1) * group_);
      for (int k = block * group_; k < end; k += kLanes) accumulate<kRows>(a, b, k, sums);
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
        const float scale = a[i / kTileColumns].scales[block] * b[i % kTileColumns].scales[block];
        totals[i] = Isa::multiply_add(sums[i], Isa::splat(scale), totals[i]);
      }
    }
    for (int i = 0; i < kSums; ++i) {
      scratch_.sums[row + i / kTileColumns][strip + column + i % kTileColumns] += Isa::sum(totals[i]);
    }
  }

  template <int kRows>
  [[gnu::always_inline]] static void accumulate(const Line* a, const Line* b, int k, Floats* sums) {
    Floats columns[kTileColumns];
#pragma GCC unroll 3
    for (int c = 0; c < kTileColumns; ++c) columns[c] = Isa::load(b[c].values + k);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const Floats values = Isa::load(a[r].values + k);
#pragma GCC unroll 3
      for (int c = 0; c < kTileColumns; ++c) {
        sums[r * kTileColumns + c] = Isa::multiply_add(values, columns[c], sums[r * kTileColumns + c]);
      }
    }
  }

  [[nodiscard]] uint32_t finish() const {
    const bool by_block = p_.recipe == Recipe::kBlock;
    float scale_b[kPatchColumns]{};
    float bias[kPatchColumns]{};
    for (int c = 0; c < columns_; ++c)
      scale_b[c] = by_block ? 1.0F : p_.scales_of_column(batch_, column_ + c).at(0);
    if (p_.bias != nullptr) load_bias(bias);
    uint32_t amax = 0;  // as bits, magnitudes keep their order and a NaN is the largest
    for (int r = 0; r < rows_; ++r) {
      float* values = scratch_.sums[r];
      const RowScale scale_a(by_block ? 1.0F : p_.scales_of_row(row_at(r)).at(0));
      for (int c = 0; c < columns_; c += kLanes) {
        Isa::store(values + c,
                   Isa::multiply_add(Isa::load(values + c) * scale_a.now,
                                     Isa::load(scale_b + c) * scale_a.later, Isa::load(bias + c)));
      }
      if (p_.amax != nullptr) {
        for (int c = 0; c < columns_; ++c) amax = std::max(amax, bits_as<uint32_t>(std::abs(values[c])));
      }
      store_row(values, int64_t{row_at(r)} * p_.n + column_);
    }
    return amax;
  }

  void load_bias(float* to) const {
    if (p_.bias_type == Type::kBFloat16) return load_bias<BFloat16>(to);
    if (p_.bias_type == Type::kFloat16) return load_bias<Float16>(to);
    load_bias<float>(to);
  }

  template <class T>
  void load_bias(float* to) const {
    simd::convert<Isa>(static_cast<const T*>(p_.bias) + int64_t{batch_} * p_.n + column_, columns_, 1.0F, to);
  }

  void store_row(const float* values, int64_t offset) const {
    const float factor = p_.scale_result != nullptr ? *p_.scale_result : 1.0F;
    if (p_.out_type == Type::kBFloat16)
      return simd::convert<Isa>(values, columns_, factor, out<BFloat16>(offset));
    if (p_.out_type == Type::kFloat16)
      return simd::convert<Isa>(values, columns_, factor, out<Float16>(offset));
    if (p_.out_type == Type::kFloat32)
      return simd::convert<Isa>(values, columns_, factor, out<float>(offset));
    simd::convert_to_fp8<Isa>(values, columns_, factor, p_.out_type, out<uint8_t>(offset));
  }

  template <class T>
  [[nodiscard]] T* out(int64_t offset) const {
    return static_cast<T*>(p_.out) + offset;
  }

  const ProductParams& p_;
  Scratch& scratch_;
  int batch_;
  int first_row_;
  int column_;
  int rows_;
  int columns_;
  int group_;  // the length of K that is summed before it is scaled
};

}  // namespace sennit::gemm::cpu
