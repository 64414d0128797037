// The arguments of a GEMM, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/fp8.h>

#include <array>
#include <span>

#include "ops/common/fp8.h"
#include "ops/gemm/params.h"

namespace sennit::gemm {

class CheckedProducts {
 public:
  explicit CheckedProducts(const sennit_fp8_scaled_mm_args& args);
  explicit CheckedProducts(const sennit_fp8_scaled_mm_list_args& args);

  [[nodiscard]] DLDevice device() const { return device_; }

  // Those that have something to write.
  [[nodiscard]] std::span<const ProductParams> params() const { return std::span(params_).first(count_); }

 private:
  void keep(const ProductParams& params);

  DLDevice device_{};
  std::array<ProductParams, SENNIT_FP8_MAX_PRODUCTS> params_;  // NOLINT: the first count_ are set
  size_t count_ = 0;
};

}  // namespace sennit::gemm
