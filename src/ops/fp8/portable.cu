// The FP8 product for any GPU and any K. Operands are widened to fp16, exactly, in registers.
//
// A block owns a tile of the result, and no block waits for another. Each warp reads its own operands,
// through L1. In a small tile the warps take turns along K, and their sums are added in a fixed order.
#include <cuda_fp8.h>

#include "gpu/mma.cuh"
#include "ops/fp8/portable_params.h"
#include "ops/fp8/values.cuh"

namespace sennit::fp8::portable {

using gpu::Words;

// A sum over K has no order, so each of a row's four lanes takes 16 consecutive values of every 64.
constexpr int kSliceDepth = 64;

// Two FP8 values, from the low 16 bits, as a pair of fp16. It is exact.
SENNIT_DEVICE uint32_t unpack_fp8(Type type, uint32_t bytes) {
  const uint32_t high_bytes = __byte_perm(bytes, 0, 0x1404);
  if (type == Type::kE5m2) return high_bytes;
#if __CUDA_ARCH__ >= 890
  return bits_as<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
#else
  // With its exponent one bit lower the value is 256 times too small. Only NaN carries out of its byte.
  const uint32_t magnitude = high_bytes & 0x7F007F00U;
  const uint32_t nan = (magnitude + 0x01000100U) & 0x80008000U;
  const auto small = bits_as<__half2>((high_bytes & 0x80008000U) | (magnitude | nan) >> 1U);
  return bits_as<uint32_t>(__hmul2(small, __float2half2_rn(256)));
#endif
}

// Rows that are not aligned.
__device__ __noinline__ uint4 load_bytes(const uint8_t* bytes, int count) {
  Words words{};
  SENNIT_UNROLL
  for (int i = 0; i < 16; ++i) {
    if (i < count) words[i / 4] |= uint32_t{bytes[i]} << (i % 4 * 8);
  }
  return bits_as<uint4>(words);
}

template <int kRowTiles, int kColumnTiles>  // of 16 x 8
class WarpTile {
 public:
  using Sums = float[kRowTiles][kColumnTiles][4];

  SENNIT_DEVICE WarpTile(const ProductParams& p, int top, int left) : p_(p), top_(top), left_(left) {}

  // Adds one step of 128.
  SENNIT_DEVICE void add_step(int step) {
    Sums part = {};
    SENNIT_UNROLL
    for (int k = 0; k < kScaleBlock; k += kSliceDepth)
      add_slice(step * kScaleBlock + k + gpu::lane() % 4 * 16, part);
    const bool scaled = p_.recipe == Recipe::kBlock;
    const float weight_scale = scaled ? *p_.scale_b.at(step, left_ / kScaleBlock) : 1;
    SENNIT_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      const float factor = scaled ? *p_.scale_a.at(min(row(r), p_.m - 1), step) * weight_scale : 1;
      SENNIT_UNROLL
      for (int c = 0; c < 2 * kColumnTiles; ++c)
        value(sums, r, c) = fmaf(value(part, r, c), factor, value(sums, r, c));
    }
  }

  SENNIT_DEVICE void write() {
    ResultWriter writer(p_);
    SENNIT_UNROLL
    for (int c = 0; c < 2 * kColumnTiles; c += 4) {
      const int column = left_ + c * 4 + gpu::lane() % 4 * 4;
      float2 terms[4];
      SENNIT_UNROLL
      for (int i = 0; i < 4; ++i)
        terms[i] = {column_scale(p_, min(column + i, p_.n - 1)), bias_at(p_, min(column + i, p_.n - 1))};
      SENNIT_UNROLL
      for (int r = 0; r < 2 * kRowTiles; ++r) {
        const float scale = row_scale(p_, min(row(r), p_.m - 1));
        const auto finish = [&](int i) {
          return fmaf(value(sums, r, c + i) * scale, terms[i].x, terms[i].y);
        };
        writer.store(row(r), column, {finish(0), finish(1), finish(2), finish(3)});
      }
    }
    writer.publish_amax();
  }

  Sums sums = {};

 private:
  [[nodiscard]] SENNIT_DEVICE int row(int r) const { return top_ + r * 8 + gpu::lane() / 4; }
  SENNIT_DEVICE static float& value(Sums& all, int r, int c) { return all[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  [[nodiscard]] SENNIT_DEVICE Words load(const uint8_t* line, int k) const {
    if (p_.k % 16 != 0) return bits_as<Words>(load_bytes(line + k, p_.k - k));
    return k < p_.k ? bits_as<Words>(*reinterpret_cast<const uint4*>(line + k)) : Words{};
  }

  SENNIT_DEVICE void add_slice(int k, Sums& part) const {
    Words a[2 * kRowTiles];
    Words b[kColumnTiles];
    SENNIT_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) a[r] = load(p_.a + min(row(r), p_.m - 1) * p_.a_stride, k);
    SENNIT_UNROLL
    for (int c = 0; c < kColumnTiles; ++c) {
      // Two tiles' columns are interleaved, so that each lane ends with four neighbours in a row.
      const int column = left_ + c / 2 * 16 + gpu::lane() / 8 * 4 + c % 2 * 2 + gpu::lane() / 4 % 2;
      b[c] = load(p_.b + min(column, p_.n - 1) * p_.b_stride, k);
    }
    SENNIT_UNROLL
    for (int word = 0; word < 4; ++word) {
      const auto pair = [&](Type type, const Words& words, int half) {
        return unpack_fp8(type, words[word] >> (16 * half));
      };
      SENNIT_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        const Words rows{pair(p_.a_type, a[2 * r], 0), pair(p_.a_type, a[2 * r + 1], 0),
                         pair(p_.a_type, a[2 * r], 1), pair(p_.a_type, a[2 * r + 1], 1)};
        SENNIT_UNROLL
        for (int c = 0; c < kColumnTiles; ++c)
          gpu::mma_fp16(part[r][c], rows, pair(p_.b_type, b[c], 0), pair(p_.b_type, b[c], 1));
      }
    }
  }

  const ProductParams& p_;
  int top_;
  int left_;
};

// The first warp gets the total.
template <class Sums>
SENNIT_DEVICE void add_warps(int warp, Sums& sums) {
  constexpr int kValues = sizeof(Sums) / sizeof(float);
  __shared__ float all[kWarps][kValues][gpu::kLanes];
  float* own = sums[0][0];
  SENNIT_UNROLL
  for (int i = 0; i < kValues; ++i) all[warp][i][gpu::lane()] = own[i];
  __syncthreads();
  for (int other = 1; warp == 0 && other < kWarps; ++other) {
    SENNIT_UNROLL
    for (int i = 0; i < kValues; ++i) own[i] += all[other][i][gpu::lane()];
  }
}

template <Tiling kTiling>
SENNIT_DEVICE void multiply(const ProductParams& p) {
  constexpr bool kSplit = kTiling.splits() > 1;
  static_assert(!kSplit || kTiling.splits() == kWarps);
  const int warp = gpu::warp();
  const uint32_t down = ceil_div(p.m, kTiling.rows());
  const int top = blockIdx.x % down * kTiling.rows() + warp % kTiling.warps_down * kTiling.warp_rows;
  const int left =
      blockIdx.x / down * kTiling.columns() + (kSplit ? 0 : warp / kTiling.warps_down * kTiling.warp_columns);
  if (top >= p.m || left >= p.n) return;
  WarpTile<kTiling.warp_rows / 16, kTiling.warp_columns / 8> tile(p, top, left);
  SENNIT_NO_UNROLL
  for (int step = kSplit ? warp : 0; step < ceil_div(p.k, kScaleBlock); step += kTiling.splits())
    tile.add_step(step);
  if constexpr (kSplit) add_warps(warp, tile.sums);
  if (!kSplit || warp == 0) tile.write();
}

extern "C" __global__ void __launch_bounds__(kWarps* gpu::kLanes)
    fp8_portable_128x128(const __grid_constant__ ProductParams p) {
  multiply<kLarge>(p);
}

extern "C" __global__ void __launch_bounds__(kWarps* gpu::kLanes)
    fp8_portable_16x16(const __grid_constant__ ProductParams p) {
  multiply<kSmall>(p);
}

}  // namespace sennit::fp8::portable
