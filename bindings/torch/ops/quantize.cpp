// The cast to FP8.
#include "declaration/declaration.h"
#include "ops/quantize/shapes.h"

namespace sennit::binding {
namespace {

struct Quantize final : Call, fp8::QuantizeArgs {
  static constexpr int64_t kUe8m0 = 1;  // a flag, because AOTInductor's generated code cannot name that type

  Integers block_sizes;
  ScalarType dtype;
  int64_t flags = 0;

  void make_outputs(Outputs& outputs) override {
    if (block_sizes && block_sizes->size() != 2) {
      fail(SENNIT_INVALID_VALUE, "block: expected rows and columns, got [{}]", fmt::join(*block_sizes, ", "));
    }
    if ((flags & ~kUe8m0) != 0) fail(SENNIT_INVALID_VALUE, "flags: expected 0 or 1, got {}", flags);
    block = block_sizes ? block_sizes->data() : nullptr;
    const quantize::BlockSizes sizes = quantize::kBlocks.at(quantize::block_index(block));
    const TensorShape scales = quantize::scale_shape(outputs.sizes("x", x), sizes);
    const bool feeds_tma = sizes == quantize::BlockSizes{1, 128} && flags != kUe8m0;
    outputs.make(q, {dtype ? *dtype : outputs.e4m3(), outputs.sizes("x", x)});
    outputs.make(scale, {flags == kUe8m0 ? kE8m0 : kFloat32, scales, feeds_tma ? kScalePadding : 0});
  }

  void prepare(Context& context) override {
    stream = context.stream();
    context.attach_workspace(*this, fp8::workspace_size(*this));
  }

  sennit_status run() override { return sennit_fp8_quantize(this); }
};

SENNIT_DECLARES void declare_quantize() {
  Declare<Quantize> op("sennit_fp8_quantize", Forms::kFunctional);
  op.input("x", op.call.x);
  op.input("block", op.call.block_sizes);
  op.selector("dtype", op.call.dtype);
  op.selector("flags", op.call.flags);
  op.output("q", op.call.q);
  op.output("scale", op.call.scale, Form::kMatrix);
}

}  // namespace
}  // namespace sennit::binding
