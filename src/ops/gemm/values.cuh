// The two ends of a GEMM's epilogue, shared by its kernels: reading the bias and storing results.
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/memory.cuh"
#include "gpu/sync.cuh"
#include "ops/gemm/params.h"

namespace sennit::gemm {

SENNIT_DEVICE float bias_at(const ProductParams& p, int column) {
  return p.bias != nullptr ? gpu::read_wide(p.bias, p.bias_type, column) : 0;
}

// The scales that apply once the sum is complete.
SENNIT_DEVICE float row_scale(const ProductParams& p, int row) {
  return p.scales_of_row(row).only_if(p.recipe != Recipe::kBlock).at(0);
}

SENNIT_DEVICE float column_scale(const ProductParams& p, int batch, int column) {
  return p.scales_of_column(batch, column).only_if(p.recipe != Recipe::kBlock).at(0);
}

// Stores finished values in the call's output type, and keeps their amax.
class ResultWriter {
 public:
  SENNIT_DEVICE explicit ResultWriter(const ProductParams& p)
      : p_(p), scale_(p.scale_result ? *p.scale_result : 1) {}

  // Four values of one row, from a column that is a multiple of 4. What lies outside the output is dropped.
  SENNIT_DEVICE void store(uint32_t row, uint32_t column, float4 values) {
    if (row >= p_.m || column >= p_.n) return;
    const int count = min(4U, p_.n - column);
    const float all[4] = {values.x, values.y, values.z, values.w};
    float v[4];
    SENNIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < count) amax_bits_ = max(amax_bits_, __float_as_uint(all[i]) & 0x7FFFFFFFU);
      v[i] = all[i] * scale_;
    }
    const int64_t at = int64_t{row} * p_.n + column;
    if (p_.out_type == Type::kFloat32) return put<float>(at, count, {v[0], v[1], v[2], v[3]});
    if (p_.out_type == Type::kBFloat16 || p_.out_type == Type::kFloat16) {
      const auto pack = [&](int i) {
        return p_.out_type == Type::kBFloat16 ? gpu::pack_bf16(v[i], v[i + 1])
                                              : gpu::pack_fp16(v[i], v[i + 1]);
      };
      return put(at, count, bits_as<gpu::Vector<uint16_t, 4>>(uint2{pack(0), pack(2)}));
    }
    const uint32_t bytes = gpu::pack_fp8(p_.out_type, v[0], v[1]) | gpu::pack_fp8(p_.out_type, v[2], v[3])
                                                                        << 16U;
    put(at, count, bits_as<gpu::Vector<uint8_t, 4>>(bytes));
  }

  // The whole warp calls it. The bits of magnitudes sort as they do, NaN last, and a maximum has no order.
  SENNIT_DEVICE void publish_amax() const {
    if (p_.amax == nullptr) return;
    const uint32_t bits = gpu::lanes_max_bits(amax_bits_);
    if (gpu::lane() == 0) gpu::raise_to(*reinterpret_cast<uint32_t*>(p_.amax), bits);
  }

 private:
  template <class T>
  SENNIT_DEVICE void put(int64_t at, int count, const gpu::Vector<T, 4>& values) const {
    T* out = static_cast<T*>(p_.out) + at;
    if (p_.n % 4 == 0) return gpu::store(out, values);
    SENNIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < count) out[i] = values[i];
    }
  }

  const ProductParams& p_;
  float scale_;
  uint32_t amax_bits_ = 0;
};

}  // namespace sennit::gemm
