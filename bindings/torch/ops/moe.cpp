// A mixture of experts: routing, and the experts' layers.
#include "declaration/declaration.h"
#include "ops/logits/shapes.h"
#include "ops/moe/shapes.h"

namespace sennit::binding {
namespace {

struct Logits final : Call, moe::LogitsArgs {
  void make_outputs(Outputs& outputs) override {
    outputs.make(out,
                 {kFloat32, logits::logits_shape(outputs.sizes("x", x), outputs.sizes("weight", weight))});
  }

  void prepare(Context& context) override { stream = context.stream(); }

  sennit_status run() override { return sennit_moe_logits(this); }
};

struct Route final : Call, moe::RouteArgs {
  bool normalizes = true;

  void make_outputs(Outputs& outputs) override {
    const TensorShape choices = route::choices_shape(outputs.sizes("logits", logits), top_k);
    outputs.make(ids, {given_ids != nullptr ? given_ids->dtype : kInt32, choices});
    outputs.make(shares, {kFloat32, choices});
  }

  void prepare(Context& context) override {
    stream = context.stream();
    normalize = flag(normalizes);
  }

  sennit_status run() override { return sennit_moe_route(this); }
};

struct Experts final : Call, moe::ExpertsArgs {
  ScalarType out_dtype;
  bool is_invariant = false;
  int64_t format_code = 0;
  bool gives_terms = false;

  void make_outputs(Outputs& outputs) override {
    if (gives_terms) {
      const moe::TermsShapes shapes =
          moe::terms_shapes(outputs.sizes("x", x), outputs.sizes("ids", ids), shared_gate_up != nullptr);
      outputs.make(term_values, {kBFloat16, shapes.values});
      outputs.make(term_shares, {kFloat32, shapes.shares});
      return;
    }
    const TensorShape result = moe::result_shape(outputs.sizes("x", x));
    outputs.make(out, {out_dtype.value_or(layer_type(*x, x_scale)), result});
  }

  void prepare(Context& context) override {
    stream = context.stream();
    batch_invariant = flag(is_invariant);
    scale_format = scale_format_of(format_code);
    context.attach_workspace(*this, moe::workspace_size(*this));
  }

  sennit_status run() override { return sennit_moe_experts(this); }
};

void declare_experts(const char* name, bool gives_terms) {
  Declare<Experts> op(name);
  op.call.gives_terms = gives_terms;
  op.input("x", op.call.x);
  op.input("x_scale", op.call.x_scale, Form::kMatrix).optional();
  op.input("ids", op.call.ids, Form::kElements);
  op.input("shares", op.call.shares, Form::kElements);
  op.input("gate_up", op.call.gate_up, Form::kRows);
  op.input("gate_up_scale", op.call.gate_up_scale, Form::kStrided);
  op.input("down", op.call.down, Form::kRows);
  op.input("down_scale", op.call.down_scale, Form::kStrided);
  op.input("shared_gate_up", op.call.shared_gate_up, Form::kRows).optional();
  op.input("shared_gate_up_scale", op.call.shared_gate_up_scale, Form::kStrided).optional();
  op.input("shared_down", op.call.shared_down, Form::kRows).optional();
  op.input("shared_down_scale", op.call.shared_down_scale, Form::kStrided).optional();
  op.input("first_expert", op.call.first_expert);
  op.input("swiglu_limit", op.call.swiglu_limit).optional();
  op.input("batch_invariant", op.call.is_invariant);
  op.input("scale_format", op.call.format_code);
  if (gives_terms) {
    op.output("term_values", op.call.term_values);
    op.output("term_shares", op.call.term_shares, Form::kElements);
    return;
  }
  op.selector("out_dtype", op.call.out_dtype);
  op.output("out", op.call.out);
}

SENNIT_DECLARES void declare_moe() {
  Declare<Logits> product("sennit_moe_logits");
  product.input("x", product.call.x);
  product.input("weight", product.call.weight);
  product.output("out", product.call.out, Form::kElements);

  Declare<Route> route("sennit_moe_route");
  route.input("logits", route.call.logits, Form::kElements);
  route.input("bias", route.call.bias, Form::kElements).optional();
  route.input("given_ids", route.call.given_ids, Form::kElements).optional();
  route.input("padding", route.call.padding, Form::kElements).optional();
  route.input("top_k", route.call.top_k);
  route.input("scoring", route.call.scoring);
  route.input("normalize", route.call.normalizes);
  route.input("scaling", route.call.scaling);
  route.output("ids", route.call.ids, Form::kElements);
  route.output("shares", route.call.shares, Form::kElements);

  declare_experts("sennit_moe_experts", false);
  declare_experts("sennit_moe_experts_terms", true);
}

}  // namespace
}  // namespace sennit::binding
