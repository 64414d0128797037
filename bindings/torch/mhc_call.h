// One mHC call, from PyTorch's tensors to the C ABI.
#pragma once

#include "runtime.h"
#include "staging.h"

namespace sennit::binding::mhc {

enum class Op : uint8_t { kPostPre, kPre, kExpandPre, kPost, kHead };

// The values of the ops' `quant` argument.
inline constexpr int64_t kNoQuant = 0;
inline constexpr int64_t kQuant1x128 = 1;
inline constexpr int64_t kQuant1x32 = 2;

// As in sennit_mhc_args. What the op does not take stays absent.
struct Numbers {
  std::optional<float> rms_eps, pre_eps, post_scale, sinkhorn_eps, norm_eps, norm_scale;
  std::optional<int64_t> sinkhorn_iters, shared_block_m;
};

// T is the dispatcher's tensor, or Python's.
template <class T>
struct BasicCall : Numbers {
  std::optional<T> x, residual, post_mix, comb_mix;
  std::optional<T> fn, scale, base, norm_weight, pre_mix;
  std::optional<T> new_residual, new_pre_mix, new_post_mix, new_comb_mix, y, y_fp8, y_scale, y_shared_scale;
};

struct Call : BasicCall<Tensor> {
  std::optional<int64_t> comm;  // for post_pre: x is first summed over this communicator's ranks
};

// Which of y's forms a functional op returns.
struct Returns {
  int64_t quant = kNoQuant;
  bool y = true;
};

// The sizes of a call, within the limits, so that a wrong shape never becomes a vast allocation.
struct Problem {
  DLDevice device;
  DLDataType type;
  Dims leading;
  int64_t tokens;
  int64_t streams;
  int64_t hidden;
  size_t workspace_bytes;
};

// `rows` is the residual, or for expand_pre x. Only that op reads `fn`.
Problem measure(Op op, const DLTensor* x, const DLTensor& rows, const DLTensor* fn);

void check_returns(Returns returns);

// `make` takes a type and a layout, and gives a new tensor.
template <class T, class Make>
void allocate_outputs(Op op, const Problem& p, Returns returns, BasicCall<T>& call, const Make& make) {
  const auto tensor = [&](DLDataType type, std::initializer_list<int64_t> trailing) {
    return make(type, Layout::dense(p.leading, trailing));
  };
  if (call.x) call.new_residual = tensor(p.type, {p.streams, p.hidden});
  if (op == Op::kPost) return;
  if (returns.y) call.y = tensor(p.type, {p.hidden});
  if (op == Op::kHead) return;
  call.new_pre_mix = tensor(kFloat32, {p.streams});
  call.new_post_mix = tensor(kFloat32, {p.streams});
  call.new_comb_mix = tensor(kFloat32, {p.streams, p.streams});
  if (returns.quant == kNoQuant) return;
  call.y_fp8 = tensor(sennit::fp8::e4m3_of(p.device), {p.hidden});
  call.y_scale =
      returns.quant == kQuant1x32
          ? tensor(kE8m0, {ceil_div(p.hidden, 32)})
          : make(kFloat32, Layout::column_major(p.leading, ceil_div(p.hidden, kScaleBlock), kScalePadding));
}

// `staging` gives each tensor's view, as a Staging does.
template <class T, class Views>
void pass_tensors(const BasicCall<T>& call, Views& staging, sennit_mhc_args& args) {
  args.x = staging.input("x", call.x);
  args.residual = staging.input("residual", call.residual);
  args.post_mix = staging.input("post_mix", call.post_mix);
  args.comb_mix = staging.input("comb_mix", call.comb_mix);
  args.fn = staging.input("fn", call.fn);
  args.scale = staging.input("scale", call.scale, Form::kElements);
  args.base = staging.input("base", call.base, Form::kElements);
  args.norm_weight = staging.input("norm_weight", call.norm_weight);
  args.pre_mix = staging.input("pre_mix", call.pre_mix);
  args.new_residual = staging.output("new_residual", call.new_residual);
  args.new_pre_mix = staging.output("new_pre_mix", call.new_pre_mix);
  args.new_post_mix = staging.output("new_post_mix", call.new_post_mix);
  args.new_comb_mix = staging.output("new_comb_mix", call.new_comb_mix);
  args.y = staging.output("y", call.y);
  args.y_fp8 = staging.output("y_fp8", call.y_fp8);
  args.y_scale = staging.output("y_scale", call.y_scale, Form::kMatrix);
  args.y_shared_scale = staging.output("y_shared_scale", call.y_shared_scale, Form::kMatrix);
}

// The C ABI's arguments, with the numbers set. They borrow `numbers`.
class Arguments : public sennit::mhc::Args {
 public:
  Arguments(const Numbers& numbers, void* on);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  [[nodiscard]] sennit_status enter(Op op) const;

 private:
  std::optional<int32_t> sinkhorn_iters_, shared_block_m_;
};

// Fills the outputs that `call` holds.
void run(Op op, Call& call);

// Allocates the outputs first.
void run(Op op, Call& call, Returns returns);

}  // namespace sennit::binding::mhc
