// What the portable GEMM's two tiles share, so that they give the same bits.
#pragma once

#include "gpu/fp8_matrix.cuh"
#include "gpu/ragged.cuh"
#include "ops/gemm/portable/params.h"
#include "ops/gemm/values.cuh"

namespace sennit::gemm::portable {

using gpu::Tile;
using gpu::Words;

inline constexpr int kChunkBytes = sizeof(Words);
inline constexpr int kChunks = kScaleBlock / kChunkBytes;  // of a line, in one step

// This lane's share of 16 lines, from read(lines, chunks), which count from its first piece.
template <class Read>
SENNIT_DEVICE gpu::Fp8Bytes gather(Read read) {
  gpu::Fp8Bytes bytes;
  SENNIT_UNROLL
  for (int slice = 0; slice < gpu::Fp8Bytes::kSlices; ++slice) {
    SENNIT_UNROLL
    for (int piece = 0; piece < gpu::Operand::kPieces; ++piece)
      bytes.slices[slice].pieces[piece] =
          read(gpu::Fp8Bytes::more_lines(piece), gpu::Fp8Bytes::more_chunks(slice, piece));
  }
  return bytes;
}

// For the small tiles, which read their operands straight into registers.
class StepLoader {
 protected:
  SENNIT_DEVICE explicit StepLoader(const ProductParams& p) : p_(p) {}

  // One step of 16 lines, from `first`. Lines past the matrix repeat its last, and zeros follow the end of K.
  SENNIT_DEVICE gpu::Fp8Bytes load(const uint8_t* matrix, int64_t stride, int first, int lines,
                                   int step) const {
    const auto read = [&](auto load_chunk) {
      return gather([&](int more_lines, int more_chunks) {
        const int line = gpu::Operand::line(0) + more_lines;
        const int k = step * kScaleBlock + (gpu::Operand::part(0) + more_chunks) * kChunkBytes;
        return load_chunk(matrix + min(first + line, lines - 1) * stride + k, p_.k - k);
      });
    };
    if (p_.k % kChunkBytes == 0)
      return read([](const uint8_t* from, int bytes) { return bytes > 0 ? gpu::load(from) : Words{}; });
    return read([](const uint8_t* from, int bytes) { return gpu::load_ragged(from, bytes); });
  }

  const ProductParams& p_;
};

// Calls use.operator()<kA, kB>() with the operands' types.
template <class Use>
SENNIT_DEVICE void with_types(const ProductParams& p, Use use) {
  if (is_e4m3(p.a_type) && is_e4m3(p.b_type)) return use.template operator()<gpu::kE4m3, gpu::kE4m3>();
  if (is_e4m3(p.a_type)) return use.template operator()<gpu::kE4m3, gpu::kE5m2>();
  if (is_e4m3(p.b_type)) return use.template operator()<gpu::kE5m2, gpu::kE4m3>();
  use.template operator()<gpu::kE5m2, gpu::kE5m2>();
}

// The block scales of one row and column, or ones, at every `stride`-th step from `first`.
class BlockScales {
 public:
  SENNIT_DEVICE BlockScales(const ProductParams& p, int row, int column, int first = 0, int stride = 1)
      : p_(p),
        a_(static_cast<const uint8_t*>(p.scales_of_row(row).address(first * kScaleBlock))),
        b_(static_cast<const uint8_t*>(p.scales_of_column(0, column).address(first * kScaleBlock))),
        a_stride_(p.scale_a.column_stride * stride * scale_bytes(p.format_a.type)),
        b_stride_(p.scale_b.row_stride * stride * scale_bytes(p.format_b.type)),
        left_(p.recipe == Recipe::kBlock ? ceil_div(ceil_div(p.k, kScaleBlock) - first, stride) : 0) {}

  // Nothing waits for the loads before `factor` is called.
  SENNIT_DEVICE void load_next() {
    if (left_ > 0) of_a_ = load_scale(a_, p_.format_a.type);
    if (left_ > 0) of_b_ = load_scale(b_, p_.format_b.type);
    a_ += a_stride_, b_ += b_stride_, --left_;
  }

  [[nodiscard]] SENNIT_DEVICE float factor() const {
    if (p_.recipe != Recipe::kBlock) return 1;
    return decode_scale(of_a_, p_.format_a.type) * decode_scale(of_b_, p_.format_b.type);
  }

 private:
  const ProductParams& p_;
  const uint8_t* a_;
  const uint8_t* b_;
  int64_t a_stride_;  // in bytes
  int64_t b_stride_;
  int left_;
  uint32_t of_a_ = 0;
  uint32_t of_b_ = 0;
};

// The scales and biases of four neighbours in a row.
class ColumnTerms {
 public:
  SENNIT_DEVICE ColumnTerms(const ProductParams& p, int first, int batch = 0) {
    SENNIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int column = min(first + i, p.n - 1);
      scales_[i] = column_scale(p, batch, column);
      biases_[i] = bias_at(p, batch * p.n + column);
    }
  }

  [[nodiscard]] SENNIT_DEVICE float4 apply(float4 sums, float row_scale) const {
    const RowScale scale(row_scale);
    const auto value = [&](float sum, int i) { return scale.apply(sum, scales_[i], biases_[i]); };
    return {value(sums.x, 0), value(sums.y, 1), value(sums.z, 2), value(sums.w, 3)};
  }

 private:
  float scales_[4];
  float biases_[4];
};

}  // namespace sennit::gemm::portable
