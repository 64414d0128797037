#include "ops/quantize/check.h"

#include "core/status.h"

namespace sennit::quantize {
namespace {

constexpr int64_t kAll = -1;

Block block_of(const int64_t* block) {
  if (block == nullptr) return Block::kTensor;
  const auto is = [block](int64_t rows, int64_t columns) { return block[0] == rows && block[1] == columns; };
  if (is(kAll, kAll)) return Block::kTensor;
  if (is(1, kAll)) return Block::kRow;
  if (is(1, 32)) return Block::k1x32;
  if (is(1, kScaleBlock)) return Block::k1x128;
  if (is(kScaleBlock, kScaleBlock)) return Block::k128x128;
  fail(SENNIT_INVALID_VALUE, "block: expected none, [1, -1], [1, 32], [1, 128] or [128, 128], got {}",
       dims_text({block, 2}));
}

// The fields that x and the block decide.
QuantizeParams measure(const Argument& x, const int64_t* block) {
  QuantizeParams p{};
  p.type = x.expect_type({Type::kBFloat16, Type::kFloat16, Type::kFloat32});
  p.block = block_of(block);
  if (p.block != Block::kTensor) x.expect_rank_at_least(1, "[..., K]");
  if (p.block == Block::k128x128 && x.shape().size() != 2) {
    fail(SENNIT_INVALID_VALUE, "x: expected shape [M, K] for blocks of 128 by 128, got {}",
         dims_text(x.shape()));
  }
  p.rows = p.columns = 1;
  for (const int64_t size : x.shape()) {
    p.rows *= p.columns;
    p.columns = size;
  }
  fp8::check_size(x, "an M", p.rows);
  fp8::check_size(x, "a K", p.columns);
  return p;
}

size_t workspace_needed(DLDevice device, const QuantizeParams& p) {
  return bits_as<int32_t>(device.device_type) != kDLCPU && p.block == Block::kTensor ? kWorkspaceBytes : 0;
}

void expect_scale_shape(const Argument& scale, const Argument& x, const QuantizeParams& p) {
  if (p.block == Block::kTensor) return fp8::expect_one_value(scale);
  const int64_t width = p.block == Block::k1x32 ? 32 : kScaleBlock;
  const int64_t columns = p.block == Block::kRow ? 1 : ceil_div(p.columns, width);
  if (p.block == Block::k128x128) return scale.expect_shape({}, {ceil_div(p.rows, width), columns});
  scale.expect_shape(x.shape().first(x.shape().size() - 1), {columns});
}

Type scale_format(const DLDataType* given, Type scale_type) {
  if (given == nullptr) return scale_type;
  return expect_type("scale_format", *given, {scale_type, Type::kE8m0});
}

}  // namespace

size_t workspace_needed(const sennit_fp8_quantize_args& args) {
  const Argument x("x", args.x);
  return workspace_needed(x.device(), measure(x, args.block));
}

CheckedCast check_cast(const sennit_fp8_quantize_args& args) {
  const Argument x("x", args.x);
  QuantizeParams p = measure(x, args.block);
  const Argument q("q", args.q);
  p.q_type = fp8::expect_fp8(q);
  q.expect_shape(x.shape(), {});
  const Argument scale("scale", args.scale);
  p.scale_type = scale.expect_type({Type::kFloat32, Type::kE8m0});
  p.power_of_two = scale_format(args.scale_format, p.scale_type) == Type::kE8m0 ? 1 : 0;
  expect_scale_shape(scale, x, p);

  Footprint footprint(x, false);
  p.x = footprint.read(x, fp8::kGpuAlignment);
  p.q = static_cast<uint8_t*>(footprint.write(q, fp8::kGpuAlignment));
  const MatrixStrides strides = scale.matrix_strides();
  p.scale = {.data = static_cast<uint8_t*>(footprint.strided(scale, 1, true)),
             .row_stride = strides.row * scale.element_bytes(),
             .column_stride = strides.column * scale.element_bytes()};
  const size_t needed = workspace_needed(x.device(), p);
  footprint.workspace(args.workspace, args.workspace_bytes, needed);
  if (needed > 0) p.partial_amax = static_cast<float*>(args.workspace);
  return {.device = x.device(), .params = p};
}

}  // namespace sennit::quantize
