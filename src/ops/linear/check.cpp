#include "ops/linear/check.h"

#include "core/status.h"
#include "ops/common/fp8.h"
#include "ops/gemm/operands.h"
#include "ops/linear/shapes.h"

namespace sennit::linear {
namespace {

// The workspace holds the bytes of x, and then its scales, in fp32. They lie as TMA can read those of a
// step: in rows where it has four, and else in columns.
struct CastLayout {
  int64_t scales_offset;
  MatrixStrides scale_strides{};  // in elements
  size_t bytes;

  explicit CastLayout(const gemm::ProductParams& p, ScaleBlock block)
      : scales_offset(round_up<int64_t>(int64_t{p.m} * p.k, fp8::kGpuAlignment)) {
    const int64_t depth = gemm::scale_counts(block, p.m, p.k).depth;
    const bool in_rows = block == gemm::k1x32;
    const int64_t pitch = round_up<int64_t>(in_rows ? depth : p.m, fp8::kGpuAlignment / sizeof(float));
    scale_strides = in_rows ? MatrixStrides{pitch, 1} : MatrixStrides{1, depth > 1 ? pitch : 0};
    bytes = scales_offset + pitch * (in_rows ? p.m : depth) * sizeof(float);
  }
};

class Checker {
 public:
  explicit Checker(const sennit_fp8_linear_args& args)
      : args_(args),
        x_("x", args.x),
        weight_("weight", args.weight),
        scale_("scale", args.scale),
        shapes_(x_.sizes(), weight_.sizes()),
        footprint_(x_, false) {
    x_type_ = fp8::expect_own_kind(x_, {Type::kBFloat16, Type::kFloat16, Type::kFloat32, Type::kE4m3,
                                        Type::kE5m2, Type::kE4m3Fnuz, Type::kE5m2Fnuz});
    p_.b_type = fp8::expect_e4m3(weight_);
    scale_.expect_type(gemm::kScaleTypes);
    weight_block_ = weight_block("scale", scale_.shape(), weight_.shape());
    p_.m = static_cast<int32_t>(shapes_.leading.product().value());
    p_.n = static_cast<int32_t>(shapes_.n.value());
    p_.k = static_cast<int32_t>(shapes_.k.value());
    p_.a_stride = p_.k;
  }

  [[nodiscard]] size_t workspace_needed() const {
    const bool casts = !is_fp8() && x_.elements() > 0 && p_.n > 0;
    return casts ? CastLayout(p_, cast_block(weight_block_)).bytes : 0;
  }

  CheckedLayer check() && {
    fp8::expect_scale_if_fp8(x_type_, args_.x_scale);
    const void* x = footprint_.read(x_, fp8::kGpuAlignment);
    check_weight();
    const Type format = args_.scale_format != nullptr
                            ? expect_type("scale_format", *args_.scale_format, gemm::kScaleTypes)
                            : p_.format_b.type;
    p_.batch_invariant = gemm::kBatchInvariance.checked(args_.batch_invariant);
    if (args_.bias != nullptr) check_bias({"bias", args_.bias});
    check_out({"out", args_.out});
    footprint_.workspace(args_.workspace, args_.workspace_bytes, workspace_needed());

    CheckedLayer layer{.device = footprint_.device()};
    if (is_fp8()) {
      take_pair(x, {"x_scale", args_.x_scale});
    } else {
      p_.a_type = fp8::own_e4m3(layer.device);
      gemm::set_blocks({cast_block(weight_block_), weight_block_}, p_);
      if (workspace_needed() > 0) layer.cast = plan_cast(x, format);
    }
    layer.product = p_;
    return layer;
  }

 private:
  [[nodiscard]] bool is_fp8() const { return type_bytes(x_type_) == 1; }

  void check_weight() {
    const int first = shapes_.is_batched ? 1 : 0;
    p_.b = gemm::locate_operand(weight_, first, first + 1, footprint_, p_.b_stride);
    p_.scale_b = gemm::locate_scale(scale_, first + 1, first, footprint_, p_.format_b);
    if (!shapes_.is_batched || p_.m == 0) return;
    p_.batches = static_cast<int32_t>(shapes_.batches.value());
    p_.b_batch_stride = gemm::stride_along(weight_, 0);
    p_.scale_b_batch_stride = gemm::stride_along(scale_, 0);
  }

  void check_bias(const Argument& bias) {
    p_.bias_type = bias.expect_type(kWideTypes);
    bias.expect_shape(shapes_.bias());
    p_.bias = footprint_.read(bias);
  }

  void check_out(const Argument& out) {
    p_.out_type = out.expect_type(kWideTypes);
    out.expect_shape(shapes_.result());
    p_.out = footprint_.write(out, fp8::kGpuAlignment);
  }

  void take_pair(const void* q, const Argument& scale) {
    p_.a = static_cast<const uint8_t*>(q);
    p_.a_type = x_type_;
    p_.format_a.type = scale.expect_type(gemm::kScaleTypes);
    gemm::set_blocks({x_block(scale.shape(), x_.shape()), weight_block_}, p_);
    const MatrixStrides strides = scale.flat_strides();
    p_.scale_a = {static_cast<const float*>(footprint_.strided(scale, 1, false)), strides.row,
                  strides.column};
  }

  // Also points the product at what the cast will write.
  quantize::QuantizeParams plan_cast(const void* x, Type format) {
    using quantize::Block;
    const ScaleBlock block = p_.format_a.block;
    const CastLayout layout(p_, block);
    auto* q = static_cast<uint8_t*>(args_.workspace);
    uint8_t* scales = q + layout.scales_offset;
    p_.a = q;
    p_.scale_a = {reinterpret_cast<const float*>(scales), layout.scale_strides.row,
                  layout.scale_strides.column};
    return {.x = x,
            .q = q,
            .scale = {scales, p_.scale_a.row_stride * 4, p_.scale_a.column_stride * 4},
            .partial_amax = nullptr,
            .rows = p_.m,
            .columns = p_.k,
            .type = x_type_,
            .q_type = p_.a_type,
            .scale_type = Type::kFloat32,
            .block = block == gemm::kPerLine ? Block::kRow
                     : block == gemm::k1x32  ? Block::k1x32
                                             : Block::k1x128,
            .power_of_two = format == Type::kE8m0 ? 1 : 0,
            .feeds_a_product = 1};
  }

  const sennit_fp8_linear_args& args_;
  Argument x_;
  Argument weight_;
  Argument scale_;
  Shapes shapes_;
  Footprint footprint_;
  Type x_type_;
  ScaleBlock weight_block_{};
  gemm::ProductParams p_{};
};

}  // namespace

size_t workspace_needed(const sennit_fp8_linear_args& args) { return Checker(args).workspace_needed(); }

CheckedLayer check_layer(const sennit_fp8_linear_args& args) { return Checker(args).check(); }

}  // namespace sennit::linear
