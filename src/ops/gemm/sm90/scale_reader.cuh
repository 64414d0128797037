// The block scales of evenly spaced lines, for a thread to load at any K with few instructions.
#pragma once

#include "gpu/memory.cuh"
#include "ops/gemm/scales.h"

namespace sennit::gemm::sm90 {

class ScaleReader {
 public:
  // The strides are in elements, and there are `count` lines.
  SENNIT_DEVICE ScaleReader(const LineScales& first, int64_t k_stride, int64_t line_stride, int count,
                            ScaleFormat format)
      : first_(static_cast<const uint8_t*>(first.address(0))),
        k_stride_(k_stride * scale_bytes(format.type)),
        line_stride_(line_stride * scale_bytes(format.type)),
        count_(count),
        depth_log2_(format.block.depth_log2) {
    asm volatile("" : "+l"(first_));  // so that it is worked out here
  }

  // Calls use(i, the scale's address) for at most kMost lines.
  template <int kMost, class Use>
  SENNIT_DEVICE void for_each(int k, Use use) const {
    const uint8_t* scale = at(k);
    SENNIT_UNROLL
    for (int i = 0; i < kMost; ++i, scale += line_stride_) {
      if (i < count_) use(i, scale);
    }
  }

  // Nothing waits for them before `bits` is read. Lines past the last get zero.
  template <int kMost>
  SENNIT_DEVICE void load(int k, Type type, uint32_t (&bits)[kMost]) const {
    if (type == Type::kE8m0) return load_as<uint8_t>(k, bits);
    load_as<uint32_t>(k, bits);
  }

  template <class T, int kMost>
  SENNIT_DEVICE void load_as(int k, uint32_t (&bits)[kMost]) const {
    const uint8_t* scale = at(k);
    SENNIT_UNROLL
    for (int i = 0; i < kMost; ++i, scale += line_stride_)
      bits[i] = i < count_ ? gpu::load_global(reinterpret_cast<const T*>(scale)) : 0;
  }

 private:
  SENNIT_DEVICE const uint8_t* at(int k) const { return first_ + (k >> depth_log2_) * k_stride_; }

  const uint8_t* first_;
  int64_t k_stride_;  // in bytes
  int64_t line_stride_;
  int count_;
  int depth_log2_;
};

}  // namespace sennit::gemm::sm90
