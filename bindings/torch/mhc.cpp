// The mHC ops' schemas. Each group of arguments stands beside the function that takes it off the stack.
//
// A shipped schema never changes, because compiled models call it by position. The names carry a
// prefix, because AOTInductor drops the namespace when it names a shim.
#include <vector>

#include "mhc_call.h"
#include "mhc_inputs.h"
#include "shims_table.h"

namespace sennit::binding::mhc {
namespace {

constexpr const char* kComm = "int comm";
Call take_call(Op op, Stack& stack, bool reduces = false) {
  Call call;
  take_inputs(op, stack, call);
  if (reduces) call.comm = stack.take<int64_t>();
  return call;
}

constexpr const char* kReturns = "int quant, bool return_y";
constexpr const char* kResults = "Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?";
template <Op op, bool kReduces = false>
void boundary(Stack& stack) {
  Call call = take_call(op, stack, kReduces);
  run(op, call, {.quant = stack.take<int64_t>(), .y = stack.take<bool>()});
  if (op != Op::kPre) stack.give(call.new_residual.value());
  stack.give(call.new_pre_mix.value(), call.new_post_mix.value(), call.new_comb_mix.value(), call.y,
             call.y_fp8, call.y_scale);
}

// As in the C ABI, the type of y_scale selects the cast.
constexpr const char* kNewResidual = "Tensor(a!) new_residual";
constexpr const char* kOutputs =
    "Tensor(b!)? new_pre_mix, Tensor(c!) new_post_mix, Tensor(d!) new_comb_mix, Tensor(e!)? y, "
    "Tensor(f!)? y_fp8, Tensor(g!)? y_scale";
constexpr const char* kSharedScale = "Tensor(h!)? y_shared_scale, int? shared_block_m";
template <Op op, bool kReduces = false>
void boundary_out(Stack& stack) {
  Call call = take_call(op, stack, kReduces);
  if (op != Op::kPre) call.new_residual = stack.take<Tensor>();
  call.new_pre_mix = stack.take<OptionalTensor>();
  call.new_post_mix = stack.take<Tensor>();
  call.new_comb_mix = stack.take<Tensor>();
  call.y = stack.take<OptionalTensor>();
  call.y_fp8 = stack.take<OptionalTensor>();
  call.y_scale = stack.take<OptionalTensor>();
  if (op == Op::kPostPre) {
    call.y_shared_scale = stack.take<OptionalTensor>();
    call.shared_block_m = stack.take<std::optional<int64_t>>();
  }
  run(op, call);
}

template <Op op, OptionalTensor BasicCall<Tensor>::* result>
void single(Stack& stack) {
  Call call = take_call(op, stack);
  run(op, call, {});
  stack.give((call.*result).value());
}

template <Op op, OptionalTensor BasicCall<Tensor>::* result>
void single_out(Stack& stack) {
  Call call = take_call(op, stack);
  call.*result = stack.take<Tensor>();
  run(op, call);
}

struct Definition {
  const char* name;
  std::vector<const char*> arguments;
  std::vector<const char*> results;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

std::vector<Definition> definitions() {
  constexpr const char* kX = "Tensor x";
  constexpr const char* kResidual = "Tensor residual";
  return {
      {"sennit_mhc_post_pre",
       {kMixed, kWeights, kNumbers, kReturns},
       {"Tensor", kResults},
       boxed<boundary<Op::kPostPre>>},
      {"sennit_mhc_post_pre_out",
       {kMixed, kWeights, kNumbers, kNewResidual, kOutputs, kSharedScale},
       {},
       boxed<boundary_out<Op::kPostPre>>},
      {"sennit_comm_post_pre",
       {kMixed, kWeights, kNumbers, kComm, kReturns},
       {"Tensor", kResults},
       boxed<boundary<Op::kPostPre, true>>},
      {"sennit_comm_post_pre_out",
       {kMixed, kWeights, kNumbers, kComm, kNewResidual, kOutputs, kSharedScale},
       {},
       boxed<boundary_out<Op::kPostPre, true>>},
      {"sennit_mhc_pre", {kResidual, kWeights, kNumbers, kReturns}, {kResults}, boxed<boundary<Op::kPre>>},
      {"sennit_mhc_pre_out", {kResidual, kWeights, kNumbers, kOutputs}, {}, boxed<boundary_out<Op::kPre>>},
      {"sennit_mhc_expand_pre",
       {kX, kWeights, kNumbers, kReturns},
       {"Tensor", kResults},
       boxed<boundary<Op::kExpandPre>>},
      {"sennit_mhc_expand_pre_out",
       {kX, kWeights, kNumbers, kNewResidual, kOutputs},
       {},
       boxed<boundary_out<Op::kExpandPre>>},
      {"sennit_mhc_post", {kMixed}, {"Tensor"}, boxed<single<Op::kPost, &Call::new_residual>>},
      {"sennit_mhc_post_out", {kMixed, kNewResidual}, {}, boxed<single_out<Op::kPost, &Call::new_residual>>},
      {"sennit_mhc_head",
       {kResidual, kWeights, kHeadNumbers},
       {"Tensor"},
       boxed<single<Op::kHead, &Call::y>>},
      {"sennit_mhc_head_out",
       {kResidual, kWeights, kHeadNumbers, "Tensor(a!) y"},
       {},
       boxed<single_out<Op::kHead, &Call::y>>},
  };
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sennit, library) {
  for (const Definition& op : definitions()) {
    library.def(
        fmt::format("{}({}) -> ({})", op.name, fmt::join(op.arguments, ", "), fmt::join(op.results, ", "))
            .c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(sennit, CPU, library) {
  for (const Definition& op : definitions()) library.impl(op.name, shims::enrol(op.name, op.kernel));
}

STABLE_TORCH_LIBRARY_IMPL(sennit, CUDA, library) {
  for (const Definition& op : definitions()) library.impl(op.name, op.kernel);
}

}  // namespace sennit::binding::mhc
