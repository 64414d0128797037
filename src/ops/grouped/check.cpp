#include "ops/grouped/check.h"

#include "ops/common/fp8.h"
#include "ops/gemm/operands.h"
#include "ops/grouped/shapes.h"
#include "ops/linear/shapes.h"

namespace sennit::grouped {
namespace {

using gemm::ScaleBlock;
using gemm::ScaleCounts;

// A scale for each line may come without its dimension for K, as PyTorch's grouped product takes it.
ScaleBlock block_of_a(Dims scale, const GroupedParams& p) {
  if (gemm::is_one_value(scale)) return gemm::kPerTensor;
  if (scale.size() == 1 && scale[0] == p.m) return gemm::kPerLine;
  if (scale.size() == 2) {
    if (const auto block = gemm::first_fit(linear::kXBlocks, {scale[0], scale[1]}, p.m, p.k)) return *block;
  }
  const auto text = [](ScaleCounts counts) { return fmt::format("[{}, {}]", counts.lines, counts.depth); };
  fail(SENNIT_INVALID_VALUE, "scale_a: for an a of [{0}, {1}], expected [{0}], {2}, got shape {3}", p.m, p.k,
       gemm::scale_shapes_text(linear::kXBlocks, p.m, p.k, text), dims_text(scale));
}

ScaleBlock block_of_b(Dims scale, const GroupedParams& p) {
  if (gemm::is_one_value(scale)) return gemm::kPerTensor;
  if (scale[0] == p.groups) {
    if (scale.size() == 1) return gemm::kPerTensor;
    if (scale.size() == 2 && scale[1] == p.n) return gemm::kPerLine;
    if (scale.size() == 3) {
      if (const auto block = gemm::first_fit(linear::kWeightBlocks, {scale[2], scale[1]}, p.n, p.k))
        return *block;
    }
  }
  const auto text = [&](ScaleCounts counts) {
    return fmt::format("[{}, {}, {}]", p.groups, counts.depth, counts.lines);
  };
  fail(SENNIT_INVALID_VALUE,
       "scale_b: for a b of [{0}, {1}, {2}], expected [{0}], [{0}, {2}], {3}, got shape {4}", p.groups, p.k,
       p.n, gemm::scale_shapes_text(linear::kWeightBlocks, p.n, p.k, text), dims_text(scale));
}

}  // namespace

Operand locate(const Argument& values, Axes axes, Type type, const Argument& scale, Axes scale_axes,
               gemm::ScaleBlock block, Footprint& footprint) {
  Operand operand{};
  operand.type = type;
  operand.data = gemm::locate_operand(values, axes.line, axes.depth, footprint, operand.line_stride);
  operand.group_stride = gemm::stride_along(values, axes.group);
  const auto scales = gemm::locate_scale(scale, scale_axes.line, scale_axes.depth, footprint, operand.format);
  operand.format.block = block;
  operand.scales = scales.data;
  operand.scale_line_stride = scales.row_stride;
  operand.scale_depth_stride = scales.column_stride;
  operand.scale_group_stride = gemm::stride_along(scale, scale_axes.group);
  return operand;
}

CheckedProduct check_product(const sennit_fp8_grouped_mm_args& args) {
  const Argument a("a", args.a);
  const Argument b("b", args.b);
  const TensorShape result = result_shape(a.sizes(), b.sizes());
  GroupedParams p{};
  p.m = static_cast<int32_t>(a.shape()[0]);
  p.k = static_cast<int32_t>(a.shape()[1]);
  p.groups = static_cast<int32_t>(b.shape()[0]);
  p.n = static_cast<int32_t>(b.shape()[2]);
  if (p.k % fp8::kGpuAlignment != 0)
    refuse_shape("a", fmt::format("[M, K] with K a multiple of {}", fp8::kGpuAlignment), a.sizes());

  Footprint footprint(a, false);
  const Argument scale_a("scale_a", args.scale_a);
  p.a = locate(a, {0, 1}, fp8::expect_e4m3(a), scale_a, {0, 1}, block_of_a(scale_a.shape(), p), footprint);
  const Argument scale_b("scale_b", args.scale_b);
  const Axes of_scale = scale_b.shape().size() == 3 ? Axes{2, 1, 0} : Axes{1, 2, 0};
  p.b =
      locate(b, {2, 1, 0}, fp8::expect_e4m3(b), scale_b, of_scale, block_of_b(scale_b.shape(), p), footprint);

  const Argument offsets("offsets", args.offsets);
  offsets.expect_type({Type::kInt32});
  offsets.expect_shape({{}, {p.groups}});
  p.ends = static_cast<const int32_t*>(footprint.read(offsets));

  const Argument out("out", args.out);
  p.out_type = out.expect_type(kWideTypes);
  out.expect_shape(result);
  p.out = footprint.write(out, fp8::kGpuAlignment);
  return {footprint.device(), p};
}

}  // namespace sennit::grouped
