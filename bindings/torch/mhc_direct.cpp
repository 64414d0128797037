// The functional mHC ops as direct calls. Each takes its op's arguments and gives its results.
#include "direct.h"
#include "mhc_inputs.h"

namespace sennit::binding::direct {
namespace {

using mhc::Op;
using Call = mhc::BasicCall<PythonTensor>;

void run(Op op, Call& call, mhc::Returns returns) {
  mhc::check_returns(returns);
  const auto view = [](const std::optional<PythonTensor>& tensor) { return Views::input("", tensor); };
  const DLTensor* rows = view(op == Op::kExpandPre ? call.x : call.residual);
  const mhc::Problem p = mhc::measure(op, view(call.x), *rows, view(call.fn));
  DeviceScope scope(p.device);
  const auto make = [&p](DLDataType type, const Layout& layout) { return allocate(p.device, type, layout); };
  mhc::allocate_outputs(op, p, returns, call, make);

  mhc::Arguments args(call, scope.stream());
  Views views;
  mhc::pass_tensors(call, views, args);
  std::optional<PythonTensor> workspace;
  if (p.workspace_bytes > 0) {
    workspace = make(kBytes, Layout::dense({}, {static_cast<int64_t>(p.workspace_bytes)}));
    args.workspace = workspace->view.data;
    args.workspace_bytes = p.workspace_bytes;
  }
  const python::Unlocked unlocked;  // the CPU's kernels take long, and a launch may wait for room
  check(args.enter(op));
}

template <Op op>
Ref boundary(Arguments& arguments) {
  Call call;
  take_inputs(op, arguments, call);
  run(op, call, {.quant = arguments.take<int64_t>(), .y = arguments.take<bool>()});
  const std::array fields{&call.new_residual, &call.new_pre_mix, &call.new_post_mix,
                          &call.new_comb_mix, &call.y,           &call.y_fp8,
                          &call.y_scale};
  return python::tuple(std::span(fields).subspan(op == Op::kPre ? 1 : 0),
                       [](auto* field) { return result(*field); });
}

template <Op op>
Ref single(Arguments& arguments) {
  Call call;
  take_inputs(op, arguments, call);
  run(op, call, {});
  return result(op == Op::kPost ? call.new_residual : call.y);
}

}  // namespace

std::span<const python::Method> mhc_methods() {
  static constexpr std::array<python::Method, 5> kMethods{{{"post_pre", function<boundary<Op::kPostPre>>},
                                                           {"pre", function<boundary<Op::kPre>>},
                                                           {"expand_pre", function<boundary<Op::kExpandPre>>},
                                                           {"post", function<single<Op::kPost>>},
                                                           {"head", function<single<Op::kHead>>}}};
  return kMethods;
}

}  // namespace sennit::binding::direct
