#include "ops/grouped/sm90/launch.h"

#include <fmt/format.h>

#include <algorithm>

namespace sennit::grouped::sm90 {
namespace {

bool varies_in_a_step(const Operand& operand) { return 1 << operand.format.block.depth_log2 < kDepth; }

Promotion promotion_of(const Layer& layer, const Operand& rows, const Operand& weights) {
  if (varies_in_a_step(rows)) return Promotion::kByGroup;
  if (weights.is_mxfp4()) return Promotion::kFolded;
  if (varies_in_a_step(weights)) return Promotion::kByGroup;
  const int block = 1 << weights.format.block.lines_log2;
  const bool boxes_lie_in_blocks = block >= layer.n || (block >= kBox && layer.second_box % kBox == 0);
  return boxes_lie_in_blocks ? Promotion::kFolded : Promotion::kByWeight;
}

ScaleTable table_of(const Operand& operand) {
  const auto bytes = [&](int64_t stride) {
    return static_cast<uint32_t>(stride * gemm::scale_bytes(operand.format.type));
  };
  return {static_cast<const uint8_t*>(operand.scales), bytes(operand.scale_line_stride),
          bytes(operand.scale_depth_stride), bytes(operand.scale_group_stride), operand.format};
}

CodeWords code_words_of(const ScaleTable& codes, int k) {
  if (reinterpret_cast<uintptr_t>(codes.data) % 4 != 0 || codes.group_stride % 4 != 0)
    return CodeWords::kNone;
  if (codes.line_stride == 1 && codes.depth_stride % 4 == 0) return CodeWords::kOfWeights;
  return codes.depth_stride == 1 && codes.line_stride % 4 == 0 && k % kDepth == 0 ? CodeWords::kOfGroups
                                                                                  : CodeWords::kNone;
}

// Tiles are `pitch` apart over `width` of the weights.
Layer layer_of(device::Device& gpu, const Operand& rows, const Operand& weights, LayerShape shape, int width,
               int pitch, int second_box) {
  Layer layer{};
  layer.across = Divisor::of(ceil_div(width, pitch));
  if (shape.groups == 0 || shape.k == 0) return layer;
  const int values_a_byte = weights.is_mxfp4() ? 2 : 1;
  layer.map = gpu.map({.data = weights.data,
                       .element_bytes = 1,
                       .rows = shape.n,
                       .columns = shape.k / values_a_byte,
                       .stride = weights.line_stride,
                       .tile_rows = kBox,
                       .tile_columns = kDepth,
                       .swizzled = true,
                       .batches = shape.groups,
                       .batch_stride = weights.group_stride});
  layer.rows = rows.data;
  layer.row_stride = static_cast<uint32_t>(rows.line_stride);
  layer.row_bytes = weights.is_mxfp4() ? round_up(shape.k, kDepth) : shape.k;
  layer.row_scales = table_of(rows);
  layer.weight_scales = table_of(weights);
  layer.weight_type = weights.type;
  layer.n = shape.n;
  layer.k = shape.k;
  layer.pitch = pitch;
  layer.second_box = second_box;
  layer.promotion = promotion_of(layer, rows, weights);
  layer.code_words = code_words_of(layer.weight_scales, shape.k);
  return layer;
}

}  // namespace

bool has_narrow_strides(const Operand& operand) {
  const int64_t of_scales =
      std::max({operand.scale_line_stride, operand.scale_depth_stride, operand.scale_group_stride});
  return std::max(operand.line_stride, of_scales * gemm::scale_bytes(operand.format.type)) <= UINT32_MAX;
}

pack::KernelSpec product_kernel(const std::string& name, const char* source, int most_rows) {
  return {.name = name,
          .source = source,
          .defines = {fmt::format("SENNIT_MOST_ROWS={}", most_rows), "SENNIT_NAME=" + name},
          .features = {"fp8_convert", "pdl", "tma", "cp_async", "setmaxnreg", "wgmma"},
          .targets = {"sm_90a"},
          .threads = static_cast<unsigned>(threads_for(most_rows)),
          .shared_bytes = kSharedBytes,
          .accepts = [](const pack::Shape& shape) { return shape[0] <= kMostGroups && shape.back() == 0; },
          .suits = pack::always,
          .rule = fmt::format("at most {} groups, and strides under 4 GiB", kMostGroups)};
}

Layer plain_layer(device::Device& gpu, const Operand& rows, const Operand& weights, LayerShape shape) {
  return layer_of(gpu, rows, weights, shape, shape.n, 2 * kBox, kBox);
}

Layer gated_layer(device::Device& gpu, const Operand& rows, const Operand& weights, LayerShape shape) {
  return layer_of(gpu, rows, weights, shape, shape.n / 2, kBox, shape.n / 2);
}

}  // namespace sennit::grouped::sm90
