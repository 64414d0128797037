// What the general GEMM's two tiles share, so that they give the same bits.
#pragma once

#include "gpu/fp8_group.cuh"
#include "ops/gemm/portable/step.cuh"

namespace sennit::gemm::portable {

inline constexpr int kGroups = kScaleBlock / kGroup;  // in one step

// The batch that this block's tile is of. Rows and columns past its matrices repeat their last.
class Batch {
 public:
  SENNIT_DEVICE Batch(const ProductParams& p, int side)
      : p_(p),
        rows_(p.batch_rows()),
        tiles_(static_cast<uint32_t>(ceil_div(rows_, side)) * ceil_div(p.n, side)) {}

  [[nodiscard]] SENNIT_DEVICE int rows() const { return rows_; }
  [[nodiscard]] SENNIT_DEVICE uint32_t tile() const { return blockIdx.x % tiles_; }

  [[nodiscard]] SENNIT_DEVICE const uint8_t* a() const { return p_.a + index() * p_.a_stride; }
  [[nodiscard]] SENNIT_DEVICE int64_t a_stride() const { return p_.batches * p_.a_stride; }
  [[nodiscard]] SENNIT_DEVICE const uint8_t* b() const { return p_.b + index() * p_.b_batch_stride; }

  // Block scales apply to each group, and the others once the sum is complete.
  [[nodiscard]] SENNIT_DEVICE LineScales group_scales_of_row(int row) const {
    return scales_of_row(row).only_if(has_blocks());
  }

  [[nodiscard]] SENNIT_DEVICE LineScales group_scales_of_column(int column) const {
    return scales_of_column(column).only_if(has_blocks());
  }

  [[nodiscard]] SENNIT_DEVICE ColumnTerms terms_from(int first) const { return {p_, first, index()}; }

  SENNIT_DEVICE void store(ResultWriter& writer, int row, int column, const ColumnTerms& terms,
                           float4 sums) const {
    if (row >= rows_) return;
    const int among_all = row * p_.batches + index();
    writer.store(among_all, column, terms.apply(sums, row_scale(p_, among_all)));
  }

 private:
  [[nodiscard]] SENNIT_DEVICE int index() const { return static_cast<int>(blockIdx.x / tiles_); }
  [[nodiscard]] SENNIT_DEVICE bool has_blocks() const { return p_.recipe == Recipe::kBlock; }

  [[nodiscard]] SENNIT_DEVICE LineScales scales_of_row(int row) const {
    return p_.scales_of_row(min(row, rows_ - 1) * p_.batches + index());
  }

  [[nodiscard]] SENNIT_DEVICE LineScales scales_of_column(int column) const {
    return p_.scales_of_column(index(), min(column, p_.n - 1));
  }

  const ProductParams& p_;
  int rows_;
  uint32_t tiles_;
};

// This lane's share of one step of 16 lines.
struct StepBytes {
  gpu::GroupBytes groups[kGroups];
};

// One step of one line's scales.
struct StepScales {
  float groups[kGroups];
};

class ScaleLoader {
 public:
  SENNIT_DEVICE explicit ScaleLoader(LineScales line) : line_(line) {}

  // Nothing waits for the loads before `scales` is called. Groups past K get a scale that is finite.
  SENNIT_DEVICE void load(int step, int k) {
    SENNIT_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const int first = step * kScaleBlock + g * kGroup;
      bits_[g] = first < k ? line_.load(first) : 0;
    }
  }

  [[nodiscard]] SENNIT_DEVICE StepScales scales() const {
    StepScales scales;
    SENNIT_UNROLL
    for (int g = 0; g < kGroups; ++g) scales.groups[g] = line_.decode(bits_[g]);
    return scales;
  }

 private:
  LineScales line_;
  uint32_t bits_[kGroups] = {};
};

// One step of a tile's 16 rows or 16 columns, with the scale of each of this lane's values.
template <Type kType, bool kRows>
struct ScaledLines {
  ScaledLines() = default;

  // The lanes from `first_lane` on hold the lines' scales.
  SENNIT_DEVICE ScaledLines(const StepBytes& bytes, const StepScales& own, int first_lane) {
    SENNIT_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      lines[g] = gpu::GroupLines<kType>(bytes.groups[g]);
      SENNIT_UNROLL
      for (int v = 0; v < Tile::kValues; ++v) {
        const int first = kRows ? gpu::first_in_row(v) : gpu::first_in_column(v);
        const int line = kRows ? Tile::row(v) : Tile::column(v);
        scales[g].values[v] =
            first < v ? scales[g].values[first] : gpu::from_lane(own.groups[g], first_lane + line);
      }
    }
  }

  gpu::GroupLines<kType> lines[kGroups];
  Tile scales[kGroups];
};

template <Type kType>
using ScaledRows = ScaledLines<kType, true>;
template <Type kType>
using ScaledColumns = ScaledLines<kType, false>;

template <Type kA, Type kB>
SENNIT_DEVICE Tile multiply_step(const ScaledRows<kA>& a, const ScaledColumns<kB>& b) {
  Tile sums{};
  SENNIT_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const Tile part = gpu::multiply(a.lines[g], b.lines[g]);
    SENNIT_UNROLL
    for (int v = 0; v < Tile::kValues; ++v)
      sums.values[v] = fmaf(part.values[v], a.scales[g].values[v] * b.scales[g].values[v], sums.values[v]);
  }
  return sums;
}

}  // namespace sennit::gemm::portable
