// The arguments of the FP8 calls, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/fp8.h>

#include <span>

#include "core/status.h"
#include "core/tensor.h"
#include "ops/fp8/kinds.h"
#include "ops/fp8/params.h"

namespace sennit::fp8 {

inline void check_size(const Argument& tensor, const char* what, int64_t size) {
  if (size <= SENNIT_FP8_MAX_SIZE) return;
  fail(SENNIT_INVALID_VALUE, "{}: expected {} of at most {}, got shape {}", tensor.name(), what,
       SENNIT_FP8_MAX_SIZE, dims_text(tensor.shape()));
}

inline void expect_one_value(const Argument& tensor) {
  if (tensor.elements() == 1) return;
  fail(SENNIT_INVALID_VALUE, "{}: expected one value, got shape {}", tensor.name(),
       dims_text(tensor.shape()));
}

inline Type expect_fp8(const Argument& tensor) {
  return expect_own_kind(tensor, {Type::kE4m3, Type::kE5m2, Type::kE4m3Fnuz, Type::kE5m2Fnuz});
}

struct CheckedCast {
  DLDevice device;
  QuantizeParams params;
};

// Checks x and block alone.
size_t workspace_needed(const sennit_fp8_quantize_args& args);

CheckedCast check_cast(const sennit_fp8_quantize_args& args);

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

}  // namespace sennit::fp8
