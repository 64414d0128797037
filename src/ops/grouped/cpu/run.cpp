// On the CPU each group is a GEMM.
#include "ops/grouped/cpu/run.h"

#include <algorithm>
#include <vector>

#include "ops/gemm/cpu/run.h"
#include "ops/gemm/operands.h"

namespace sennit::grouped {
namespace {

uint8_t* row_of_out(const GroupedParams& p, int64_t row) {
  return static_cast<uint8_t*>(p.out) + row * p.n * type_bytes(p.out_type);
}

const float* first_scale(const Operand& operand, int line, int group) {
  return static_cast<const float*>(operand.scales_of(line, group).address(0));
}

}  // namespace

gemm::ProductParams product_of(const GroupedParams& p, int group, int first, int end) {
  gemm::ProductParams product{};
  product.m = end - first;
  product.n = p.n;
  product.k = p.k;
  product.out = row_of_out(p, first);
  product.out_type = p.out_type;
  if (p.k == 0) return product;  // there are no operands to point into
  product.a = p.a.line(first);
  product.b = p.b.line(0, group);
  product.a_stride = p.a.line_stride;
  product.b_stride = p.b.line_stride;
  product.a_type = p.a.type;
  product.b_type = p.b.type;
  product.scale_a = {first_scale(p.a, first, 0), p.a.scale_line_stride, p.a.scale_depth_stride};
  product.scale_b = {first_scale(p.b, 0, group), p.b.scale_depth_stride, p.b.scale_line_stride};
  product.format_a = p.a.format;
  product.format_b = p.b.format;
  gemm::set_blocks({p.a.format.block, p.b.format.block}, product);
  return product;
}

void run_on_cpu(const GroupedParams& params, const device::CpuStream& stream, device::CpuIsa isa) {
  std::vector<gemm::ProductParams> products;
  int first = 0;
  for (int group = 0; group < params.groups; ++group) {
    const int end = params.ends[group];
    if (end < first || end > params.m) {
      fail(SENNIT_INVALID_VALUE,
           "offsets[{}]: expected {} to {}, from the offset before it to the rows of a, got {}", group, first,
           params.m, end);
    }
    if (end > first) products.push_back(product_of(params, group, first, end));
    first = end;
  }
  gemm::run_on_cpu(products, stream, isa);
  std::fill(row_of_out(params, first), row_of_out(params, params.m), 0);
}

}  // namespace sennit::grouped
