#include "ops/moe/weights.h"

#include <sennit/moe.h>

#include "ops/common/fp8.h"
#include "ops/gemm/operands.h"
#include "ops/grouped/check.h"
#include "ops/linear/shapes.h"

namespace sennit::moe {
namespace {

// One layer of each expert.
class Layer {
 public:
  Layer(const Argument& values, const Argument& scale, const char* form)
      : values_(values),
        scale_(scale),
        type_(fp8::expect_own_kind(values, {Type::kE4m3, Type::kE4m3Fnuz, Type::kE2m1Pair})) {
    if (values.shape().size() != 3) refuse_shape(values.name(), form, values.sizes());
  }

  [[nodiscard]] int64_t experts() const { return values_.shape()[0]; }
  [[nodiscard]] int64_t n() const { return values_.shape()[1]; }
  [[nodiscard]] int64_t k() const { return values_.shape()[2] * (is_mxfp4() ? 2 : 1); }
  [[nodiscard]] bool is_mxfp4() const { return type_ == Type::kE2m1Pair; }

  // `size` is K's name.
  void check_depth(const char* size) const {
    const int step = fp8::kGpuAlignment * (is_mxfp4() ? 2 : 1);
    if (k() > 0 && k() % step == 0 && k() <= kMostSize) return;
    fail(SENNIT_INVALID_VALUE,
         "{}: expected {} to be a multiple of {}, from {} to {}, got {} from shape {}{}", values_.name(),
         size, step, step, kMostSize, k(), dims_text(values_.shape()), is_mxfp4() ? " in MXFP4" : "");
  }

  [[nodiscard]] Operand locate(Footprint& footprint) const {
    constexpr grouped::Axes kAxes{1, 2, 0};
    return grouped::locate(values_, kAxes, type_, scale_, kAxes, block(), footprint);
  }

 private:
  [[nodiscard]] gemm::ScaleBlock block() const {
    if (!is_mxfp4()) return linear::weight_block(scale_.name(), scale_.shape(), values_.shape());
    scale_.expect_type({Type::kE8m0});
    scale_.expect_shape({{}, {experts(), n(), k() / gemm::kGroup}});
    return gemm::k1x32;
  }

  const Argument& values_;
  const Argument& scale_;
  Type type_;
};

}  // namespace

CheckedWeights check_weights(const WeightArguments& given, Footprint& footprint) {
  const Layer gate_up(given.gate_up, given.gate_up_scale, "[E, 2W, H]");
  const Layer down(given.down, given.down_scale, "[E, H, W]");
  if (gate_up.experts() > SENNIT_MOE_MAX_EXPERTS || gate_up.n() % 2 != 0) {
    refuse_shape(given.gate_up.name(), fmt::format("[E, 2W, H] with E at most {}", SENNIT_MOE_MAX_EXPERTS),
                 given.gate_up.sizes());
  }
  const int64_t width = gate_up.n() / 2;
  if (down.experts() != gate_up.experts() || down.n() != gate_up.k() || down.k() != width) {
    refuse_shape(
        given.down.name(),
        fmt::format("[{}, {}, {}{}] to match {} {}", gate_up.experts(), gate_up.k(), width,
                    down.is_mxfp4() ? " / 2" : "", given.gate_up.name(), dims_text(given.gate_up.shape())),
        given.down.sizes());
  }
  gate_up.check_depth("H");
  down.check_depth("W");
  return {.weights = {gate_up.locate(footprint), down.locate(footprint), static_cast<int32_t>(width)},
          .experts = static_cast<int32_t>(gate_up.experts()),
          .hidden = static_cast<int32_t>(gate_up.k())};
}

}  // namespace sennit::moe
