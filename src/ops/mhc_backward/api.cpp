// The C entry points: check, choose, launch.
#include <sennit/mhc_backward.h>

#include "core/status.h"
#include "ops/mhc/check.h"
#include "ops/mhc_backward/cpu/run.h"
#include "ops/mhc_backward/launch.h"

namespace sennit::mhc::backward {
namespace {

constexpr size_t kVector = 16;  // kernels move this many bytes at a time

// Whether there is a gradient, which there may be only of a tensor that the call has.
bool given(const char* name, const DLTensor* gradient, bool exists) {
  if (gradient != nullptr && !exists) {
    fail(SENNIT_INVALID_VALUE, "{}: expected none, because the forward call has no such tensor", name);
  }
  return gradient != nullptr;
}

void check_upstream(Op op, const sennit_mhc_backward_args& args, CheckedCall& call, Gradients& g) {
  const auto activation = [&](const char* name, const DLTensor* tensor, bool exists, bool all_streams) {
    if (!given(name, tensor, exists)) return static_cast<void*>(nullptr);
    return call.footprint().read(call.activation(name, tensor, all_streams), kVector);
  };
  const auto mix = [&](const char* name, const DLTensor* tensor, bool exists, bool square) {
    if (!given(name, tensor, exists)) return static_cast<float*>(nullptr);
    return static_cast<float*>(call.footprint().read(call.mix(name, tensor, square), kVector));
  };
  const bool collapses = op != Op::kPost;
  const bool all_mixes = collapses && op != Op::kHead;
  g.new_residual =
      activation("grad_new_residual", args.grad_new_residual, g.call.source != Source::kResidual, true);
  g.new_pre_mix = mix("grad_new_pre_mix", args.grad_new_pre_mix, collapses, false);
  g.new_post_mix = mix("grad_new_post_mix", args.grad_new_post_mix, all_mixes, false);
  g.new_comb_mix = mix("grad_new_comb_mix", args.grad_new_comb_mix, all_mixes, true);
  g.y = activation("grad_y", args.grad_y, collapses, false);
}

void check_wanted(const sennit_mhc_backward_args& args, const sennit_mhc_args& forward, CheckedCall& call,
                  Gradients& g) {
  const auto like = [&]<class T>(T*& data, const char* name, const DLTensor* tensor, const DLTensor* input,
                                 size_t alignment = kVector) {
    if (!given(name, tensor, input != nullptr)) return;
    const Argument model(name, input);
    const Argument gradient(name, tensor);
    gradient.expect_type({model.expect_type(kWideTypes)});
    gradient.expect_shape(model.sizes());
    data = static_cast<T*>(call.footprint().write(gradient, alignment));
  };
  like(g.x, "grad_x", args.grad_x, forward.x);
  like(g.residual, "grad_residual", args.grad_residual, forward.residual);
  like(g.post_mix, "grad_post_mix", args.grad_post_mix, forward.post_mix);
  like(g.comb_mix, "grad_comb_mix", args.grad_comb_mix, forward.comb_mix);
  like(g.fn, "grad_fn", args.grad_fn, forward.fn);
  like(g.scale, "grad_scale", args.grad_scale, forward.scale, 1);
  like(g.base, "grad_base", args.grad_base, forward.base, 1);
  like(g.norm_weight, "grad_norm_weight", args.grad_norm_weight, forward.norm_weight);
  like(g.pre_mix, "grad_pre_mix", args.grad_pre_mix, forward.pre_mix);
}

void run(Op op, const sennit_mhc_backward_args* given_args) {
  constexpr size_t kFirstSize = offsetof(sennit_mhc_backward_args, grad_pre_mix) + sizeof(void*);
  const sennit_mhc_backward_args args = read_struct(given_args, "args", kFirstSize);
  const sennit_mhc_args forward =
      read_struct(args.forward, "forward", offsetof(sennit_mhc_args, norm_scale) + sizeof(void*));
  CheckedCall call(op, forward, Pass::kBackward);
  Gradients g{};
  g.call = call.params();
  check_upstream(op, args, call, g);
  check_wanted(args, forward, call, g);

  const mhc::Params& p = g.call;
  const DLDevice where = call.footprint().device();
  if (p.tokens == 0) return;
  if (where.device_type == kDLCPU) return run_on_cpu(g, device::CpuStream(args.stream), device::cpu_isa());

  call.footprint().workspace(args.workspace, args.workspace_bytes,
                             workspace_size(p.type, p.tokens, p.streams, p.hidden));
  device::Device& gpu = device::gpu(where);
  gpu.check();
  launch(gpu, g, args.stream, args.workspace);
}

sennit_status call(Op op, const sennit_mhc_backward_args* args) {
  return guarded([=] { run(op, args); });
}

}  // namespace
}  // namespace sennit::mhc::backward

using sennit::mhc::Op;

sennit_status sennit_mhc_post_pre_backward(const sennit_mhc_backward_args* args) {
  return sennit::mhc::backward::call(Op::kPostPre, args);
}

sennit_status sennit_mhc_pre_backward(const sennit_mhc_backward_args* args) {
  return sennit::mhc::backward::call(Op::kPre, args);
}

sennit_status sennit_mhc_expand_pre_backward(const sennit_mhc_backward_args* args) {
  return sennit::mhc::backward::call(Op::kExpandPre, args);
}

sennit_status sennit_mhc_post_backward(const sennit_mhc_backward_args* args) {
  return sennit::mhc::backward::call(Op::kPost, args);
}

sennit_status sennit_mhc_head_backward(const sennit_mhc_backward_args* args) {
  return sennit::mhc::backward::call(Op::kHead, args);
}

sennit_status sennit_mhc_backward_workspace_size(DLDevice device, DLDataType type, int64_t tokens,
                                                 int64_t streams, int64_t hidden, size_t* bytes) {
  using namespace sennit;
  return guarded([=] {
    const Type checked = expect_type("type", type, kWideTypes);
    mhc::check_limits("shape", tokens, streams, hidden);
    required(bytes, "bytes") =
        device.device_type == kDLCPU ? 0 : mhc::backward::workspace_size(checked, tokens, streams, hidden);
  });
}
