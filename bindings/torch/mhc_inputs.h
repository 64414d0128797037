// The mHC ops' inputs. Each group's schema stands beside the function that takes it from the dispatcher's
// stack, or from the arguments of a direct call.
#pragma once

#include "mhc_call.h"

namespace sennit::binding::mhc {

template <class Source>
float take_float(Source& stack) {
  return static_cast<float>(stack.template take<double>());
}

inline constexpr const char* kMixed = "Tensor x, Tensor residual, Tensor post_mix, Tensor comb_mix";
template <class Source, class T>
void take_rows(Op op, Source& stack, BasicCall<T>& call) {
  if (op != Op::kPre && op != Op::kHead) call.x = stack.template take<T>();
  if (op != Op::kExpandPre) call.residual = stack.template take<T>();
  if (op != Op::kPostPre && op != Op::kPost) return;
  call.post_mix = stack.template take<T>();
  call.comb_mix = stack.template take<T>();
}

inline constexpr const char* kWeights =
    "Tensor fn, Tensor scale, Tensor base, Tensor? norm_weight, Tensor? pre_mix";
template <class Source, class T>
void take_weights(Source& stack, BasicCall<T>& call) {
  call.fn = stack.template take<T>();
  call.scale = stack.template take<T>();
  call.base = stack.template take<T>();
  call.norm_weight = stack.template take<std::optional<T>>();
  call.pre_mix = stack.template take<std::optional<T>>();
}

inline constexpr const char* kNumbers =
    "float rms_eps, float pre_eps, float post_scale, float sinkhorn_eps, int sinkhorn_iters, "
    "float norm_eps, float norm_scale";
inline constexpr const char* kHeadNumbers = "float rms_eps, float pre_eps, float norm_eps, float norm_scale";
template <class Source, class T>
void take_numbers(Op op, Source& stack, BasicCall<T>& call) {
  call.rms_eps = take_float(stack);
  call.pre_eps = take_float(stack);
  if (op != Op::kHead) {
    call.post_scale = take_float(stack);
    call.sinkhorn_eps = take_float(stack);
    call.sinkhorn_iters = stack.template take<int64_t>();
  }
  call.norm_eps = take_float(stack);
  call.norm_scale = take_float(stack);
}

template <class Source, class T>
void take_inputs(Op op, Source& stack, BasicCall<T>& call) {
  take_rows(op, stack, call);
  if (op == Op::kPost) return;
  take_weights(stack, call);
  take_numbers(op, stack, call);
}

}  // namespace sennit::binding::mhc
