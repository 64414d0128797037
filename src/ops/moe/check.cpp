#include "ops/moe/check.h"

#include <optional>

#include "ops/common/fp8.h"
#include "ops/gemm/operands.h"
#include "ops/linear/shapes.h"
#include "ops/moe/shapes.h"
#include "ops/moe/weights.h"

namespace sennit::moe {
namespace {

constexpr Option kFirstExpert{.name = "first_expert", .fallback = 0, .least = 0, .most = INT32_MAX};

// Deals out a workspace. With no memory it only counts.
class Arena {
 public:
  explicit Arena(void* memory) : memory_(static_cast<uint8_t*>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const size_t first = bytes_;
    bytes_ += round_up<size_t>(count * sizeof(T), fp8::kGpuAlignment);
    return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + first) : nullptr;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  uint8_t* memory_;
  size_t bytes_ = 0;
};

class Checker {
 public:
  explicit Checker(const sennit_moe_experts_args& args)
      : args_(args), x_("x", args.x), ids_("ids", args.ids), footprint_(x_, false) {
    x_type_ = fp8::expect_own_kind(
        x_, {Type::kBFloat16, Type::kFloat16, Type::kFloat32, Type::kE4m3, Type::kE4m3Fnuz});
    const Sizes tokens = route::tokens_of("x", "[..., H]", x_.sizes());
    p_.tokens = static_cast<int32_t>(tokens.product().value());
    check_routed();
    if (args.shared_gate_up != nullptr || args.shared_gate_up_scale != nullptr ||
        args.shared_down != nullptr || args.shared_down_scale != nullptr) {
      check_shared();
    }
    p_.ids.type = ids_.expect_type(kIdTypes);
    const int64_t top_k = ids_.shape().empty() ? 0 : ids_.shape().back();
    if (!ids_.has_shape({tokens, {top_k}}) || top_k > SENNIT_MOE_MAX_TOP_K) {
      refuse_shape("ids",
                   fmt::format("[{}{}k] with k at most {}, to match x {}",
                               fmt::join(x_.shape().first(tokens.rank()), ", "),
                               tokens.rank() > 0 ? ", " : "", SENNIT_MOE_MAX_TOP_K, dims_text(x_.shape())),
                   ids_.sizes());
    }
    p_.top_k = static_cast<int32_t>(top_k);
  }

  // Points the call into `workspace`, and returns the bytes that it takes.
  size_t lay_out(void* workspace) {
    if (p_.tokens == 0) return 0;
    Arena arena(workspace);
    if (!is_fp8()) plan_cast(p_.tokens, p_.hidden, p_.routed.gate_up, arena, p_.cast_x, p_.x);
    const int width = round_up(std::max(p_.routed.width, p_.shared.width), kScaleBlock);
    plan_cast(p_.slots(), width, p_.routed.down, arena, p_.cast_h, p_.h);
    if (args_.term_values == nullptr) p_.results = arena.take<uint16_t>(int64_t{p_.slots()} * p_.hidden);
    p_.arrivals = arena.take<uint64_t>(int64_t{p_.tokens} * ceil_div(p_.hidden, kSumColumns));
    p_.sorted = arena.take<int32_t>(p_.slots());
    p_.ends = arena.take<int32_t>(p_.groups());
    if (footprint_.device().device_type == kDLCUDA) lay_out_for_hopper(arena);
    return arena.bytes();
  }

  CheckedExperts check() && {
    fp8::expect_scale_if_fp8(x_type_, args_.x_scale);
    const void* x = footprint_.read(x_, fp8::kGpuAlignment);
    p_.ids.data = footprint_.read(ids_);
    const Argument shares("shares", args_.shares);
    shares.expect_type({Type::kFloat32});
    shares.expect_shape(ids_.sizes());
    p_.shares = static_cast<const float*>(footprint_.read(shares));
    check_options();
    args_.term_values != nullptr || args_.term_shares != nullptr ? check_terms() : check_out();

    footprint_.workspace(args_.workspace, args_.workspace_bytes, lay_out(nullptr));
    lay_out(args_.workspace);
    if (is_fp8()) take_pair(x, {"x_scale", args_.x_scale});
    p_.cast_x.x = is_fp8() ? nullptr : x;
    p_.cast_x.type = x_type_;
    return {footprint_.device(), p_};
  }

 private:
  [[nodiscard]] bool is_fp8() const { return type_bytes(x_type_) == 1; }

  void lay_out_for_hopper(Arena& arena) {
    using grouped::sm90::kBox, grouped::sm90::kMostParts;
    if (p_.routed.gate_up.is_mxfp4() || p_.shared.gate_up.is_mxfp4())
      p_.interleaved_x = arena.take<uint8_t>(int64_t{p_.tokens} * p_.interleaved_bytes());
    p_.partials = arena.take<float>(int64_t{kMostParts} * p_.split_rows() * 2 * kBox);
    p_.tickets = arena.take<uint32_t>(kTickets);
  }

  void check_routed() {
    const CheckedWeights routed = check_weights({{"gate_up", args_.gate_up},
                                                 {"gate_up_scale", args_.gate_up_scale},
                                                 {"down", args_.down},
                                                 {"down_scale", args_.down_scale}},
                                                footprint_);
    if (x_.shape().back() != routed.hidden)
      refuse_shape("x", fmt::format("[..., {}] to match the weights", routed.hidden), x_.sizes());
    p_.routed = routed.weights;
    p_.experts = routed.experts;
    p_.hidden = routed.hidden;
  }

  void check_shared() {
    const CheckedWeights shared = check_weights({{"shared_gate_up", args_.shared_gate_up},
                                                 {"shared_gate_up_scale", args_.shared_gate_up_scale},
                                                 {"shared_down", args_.shared_down},
                                                 {"shared_down_scale", args_.shared_down_scale}},
                                                footprint_);
    if (shared.experts != 1 || shared.hidden != p_.hidden) {
      fail(SENNIT_INVALID_VALUE, "shared_gate_up: expected 1 expert with an H of {}, got {} with an H of {}",
           p_.hidden, shared.experts, shared.hidden);
    }
    p_.shared = shared.weights;
    p_.has_shared = 1;
  }

  void check_options() {
    p_.first_expert = kFirstExpert.checked(args_.first_expert);
    p_.limit = args_.swiglu_limit != nullptr ? *args_.swiglu_limit : INFINITY;
    if (!(p_.limit > 0)) fail(SENNIT_INVALID_VALUE, "swiglu_limit: expected more than 0, got {}", p_.limit);
    p_.batch_invariant = gemm::kBatchInvariance.checked(args_.batch_invariant);
    if (args_.scale_format != nullptr)
      scale_format_ = expect_type("scale_format", *args_.scale_format, gemm::kScaleTypes);
  }

  void check_out() {
    const Argument out("out", args_.out);
    p_.out_type = out.expect_type(kWideTypes);
    out.expect_shape(result_shape(x_.sizes()));
    p_.out = footprint_.write(out, fp8::kGpuAlignment);
    p_.down_sums = p_.tokens <= kMostTokensSummedInDown ? 1 : 0;
  }

  void check_terms() {
    const Argument values("term_values", args_.term_values);
    const Argument shares("term_shares", args_.term_shares);
    if (args_.out != nullptr) fail(SENNIT_INVALID_VALUE, "out: expected none, because there are term_values");
    const TermsShapes shapes = terms_shapes(x_.sizes(), ids_.sizes(), p_.has_shared != 0);
    values.expect_type({Type::kBFloat16});
    values.expect_shape(shapes.values);
    shares.expect_type({Type::kFloat32});
    shares.expect_shape(shapes.shares);
    p_.results = static_cast<uint16_t*>(footprint_.write(values, fp8::kGpuAlignment));
    p_.term_shares = static_cast<float*>(footprint_.write(shares));
  }

  void take_pair(const void* q, const Argument& scale) {
    p_.x.data = static_cast<const uint8_t*>(q);
    p_.x.line_stride = p_.hidden;
    p_.x.type = x_type_;
    p_.x.format = {scale.expect_type(gemm::kScaleTypes), linear::x_block(scale.shape(), x_.shape())};
    const MatrixStrides strides = scale.flat_strides();
    p_.x.scales = footprint_.strided(scale, 1, false);
    p_.x.scale_line_stride = strides.row;
    p_.x.scale_depth_stride = strides.column;
  }

  // The cast of what `weight` multiplies, and the operand that it makes.
  void plan_cast(int64_t rows, int64_t columns, const Operand& weight, Arena& arena,
                 quantize::QuantizeParams& cast, Operand& operand) const {
    const bool is_fine = !weight.is_mxfp4() && weight.format.block.depth_log2 == gemm::k1x32.depth_log2;
    const gemm::ScaleBlock block = is_fine ? gemm::k1x32 : gemm::k1x128;
    const int64_t groups = gemm::scale_counts(block, rows, columns).depth;
    cast.q = arena.take<uint8_t>(rows * columns);
    cast.scale = {arena.take<uint8_t>(rows * groups * 4), 4, rows * 4};  // a step's lie side by side
    cast.rows = rows;
    cast.columns = columns;
    cast.q_type = fp8::own_e4m3(footprint_.device());
    cast.scale_type = Type::kFloat32;
    cast.block = is_fine ? quantize::Block::k1x32 : quantize::Block::k1x128;
    cast.power_of_two = scale_format_.value_or(weight.format.type) == Type::kE8m0 ? 1 : 0;
    operand = {.data = cast.q,
               .line_stride = columns,
               .group_stride = 0,
               .scales = cast.scale.data,
               .scale_depth_stride = rows,
               .scale_line_stride = 1,
               .scale_group_stride = 0,
               .format = {Type::kFloat32, block},
               .type = cast.q_type};
  }

  const sennit_moe_experts_args& args_;
  Argument x_;
  Argument ids_;
  Footprint footprint_;
  Type x_type_;
  std::optional<Type> scale_format_;
  ExpertsParams p_{};
};

}  // namespace

size_t workspace_needed(const sennit_moe_experts_args& args) { return Checker(args).lay_out(nullptr); }

CheckedExperts check_experts(const sennit_moe_experts_args& args) { return Checker(args).check(); }

}  // namespace sennit::moe
