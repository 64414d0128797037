// Which products the vendor's library serves on each card, and the call that hands one to it.
#pragma once

#include <sennit/fp8.h>

#include "ops/gemm/params.h"
#include "pack/catalog.h"
#include "pack/targets.h"

namespace sennit::gemm {

// Which operands may be e5m2. No library takes two.
enum class E5m2 : uint8_t { kNeither, kA, kEither };

// One product of a vendor's library, as `torch._scaled_mm` reaches it.
struct VendorRule {
  sennit_fp8_vendor_recipe recipe;
  std::array<std::string_view, 4> families;
  std::string_view library;
  int32_t least_cuda = 0;
  E5m2 e5m2 = E5m2::kNeither;
  bool is_narrow = false;  // it gives only bf16, and ignores the operands' padding
  int32_t m_multiple = 1;
  int32_t k_multiple = 16;

  [[nodiscard]] const pack::KernelSpec& as_kernel() const;  // which has only a name
  [[nodiscard]] std::string needs() const;                  // what a shape cannot show, in words
};

struct VendorQuery {
  const pack::Target* card;  // null: one that Sennit does not know
  int32_t cuda_version;
  bool at_any_speed;           // even where the portable kernel is expected to win
  bool scale_a_may_be_e8m0{};  // a cast has yet to write it, in powers of two
};

// Null if the vendor has no product for the call, or none that is worth taking.
const VendorRule* find_vendor_rule(const ProductParams& p, const VendorQuery& query);

void run_vendor(const sennit_fp8_vendor& vendor, const VendorRule& rule, const ProductParams& p,
                DLDevice device, void* stream);

}  // namespace sennit::gemm
