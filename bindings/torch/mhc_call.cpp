#include "mhc_call.h"

#include <string_view>

#include "staging.h"

namespace sennit::binding::mhc {
namespace {

constexpr int64_t kSharedTile = 128;  // the shared expert's scales are permuted within this many rows

// In the order of Op.
constexpr std::array kEntryPoints{sennit_mhc_post_pre, sennit_mhc_pre, sennit_mhc_expand_pre, sennit_mhc_post,
                                  sennit_mhc_head};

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

int64_t streams_of(const DLTensor& fn) {
  for (int64_t n = 1; n <= SENNIT_MHC_MAX_STREAMS; ++n) {
    if (fn.ndim == 2 && fn.shape[0] == n * (n + 2)) return n;
  }
  fail(SENNIT_INVALID_VALUE, "fn: expected shape [n (n + 2), n hidden] for 1 to {} streams, got [{}]",
       SENNIT_MHC_MAX_STREAMS, fmt::join(shape_of(fn), ", "));
}

Problem measure(Op op, const Call& call) {
  const bool expands = op == Op::kExpandPre;
  const char* name = expands ? "x" : "residual";
  const DLTensor rows = required_view(name, expands ? call.x : call.residual);
  const Dims shape = shape_of(rows);
  const size_t inner = expands ? 1 : 2;
  if (shape.size() < inner) {
    fail(SENNIT_INVALID_VALUE, "{}: expected shape [..., {}hidden], got [{}]", name,
         expands ? "" : "streams, ", fmt::join(shape, ", "));
  }
  Problem p{.device = rows.device,
            .type = call.x ? view_of("x", *call.x).dtype : rows.dtype,
            .leading = shape.first(shape.size() - inner),
            .tokens = 1,
            .streams = expands ? streams_of(required_view("fn", call.fn)) : shape[shape.size() - 2],
            .hidden = shape.back(),
            .workspace_bytes = 0};
  for (const int64_t size : p.leading) p.tokens *= size;
  const sennit_status status =
      sennit_mhc_workspace_size(p.device, p.type, p.tokens, p.streams, p.hidden, &p.workspace_bytes);
  if (status != SENNIT_OK) {
    // The message names that function's argument. Name the tensor that it came from.
    const std::string_view message = sennit_last_error();
    fail(status, "{}:{}", status == SENNIT_INVALID_TYPE && call.x ? "x" : name,
         message.substr(message.find(':') + 1));
  }
  return p;
}

void check_returns(Returns returns) {
  if (returns.quant < kNoQuant || returns.quant > kQuant1x32) {
    fail(SENNIT_INVALID_VALUE, "quant: expected 0 (none), 1 (1x128) or 2 (1x32), got {}", returns.quant);
  }
  if (!returns.y && returns.quant == kNoQuant) {
    fail(SENNIT_INVALID_VALUE, "return_y: expected True, because there is no quant");
  }
}

void allocate_outputs(Op op, const Problem& p, Returns returns, Call& call) {
  const auto tensor = [&p](DLDataType type, std::initializer_list<int64_t> trailing) {
    return empty(p.device, type, p.leading, trailing);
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
          : empty_column_major(p.device, kFloat32, p.leading, ceil_div(p.hidden, kScaleBlock), kScalePadding);
}

// DeepGEMM's callers pass the shared expert's scales as a [T, H / 128] view of a taller buffer. It is
// widened here and not in Python, since only here is the storage of a compiled graph's tensor known.
void widen_shared_scale(const Problem& p, Call& call) {
  if (!call.y_shared_scale || call.shared_block_m.value_or(0) < 1) return;  // the C ABI judges these
  const int64_t block = narrow("shared_block_m", call.shared_block_m.value_or(0));
  const int64_t rows = ceil_div(p.tokens, block) * ceil_div(block, kSharedTile) * kSharedTile;
  const DLTensor view = view_of("y_shared_scale", *call.y_shared_scale);
  if (view.ndim != 2 || view.shape[0] != p.tokens || p.tokens == rows) return;
  if (view.strides[0] != 1 || view.strides[1] < rows) {
    fail(SENNIT_INVALID_VALUE, "y_shared_scale: expected strides [1, at least {}], got [{}]", rows,
         fmt::join(strides_of(view), ", "));
  }
  call.y_shared_scale = resized_view("y_shared_scale", *call.y_shared_scale, std::array{rows, view.shape[1]});
}

void pass_tensors(const Call& call, Staging& staging, sennit_mhc_args& args) {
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

template <class T>
const T* pointer_to(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

std::optional<int32_t> narrowed(const char* name, std::optional<int64_t> value) {
  return value ? std::optional(narrow(name, *value)) : std::nullopt;
}

void launch(Op op, const Problem& p, const Call& call, void* stream) {
  const std::optional<int32_t> sinkhorn_iters = narrowed("sinkhorn_iters", call.sinkhorn_iters);
  const std::optional<int32_t> shared_block_m = narrowed("shared_block_m", call.shared_block_m);
  sennit::mhc::Args args;
  args.stream = stream;
  args.shared_block_m = pointer_to(shared_block_m);
  args.rms_eps = pointer_to(call.rms_eps);
  args.pre_eps = pointer_to(call.pre_eps);
  args.post_scale = pointer_to(call.post_scale);
  args.sinkhorn_eps = pointer_to(call.sinkhorn_eps);
  args.sinkhorn_iters = pointer_to(sinkhorn_iters);
  args.norm_eps = pointer_to(call.norm_eps);
  args.norm_scale = pointer_to(call.norm_scale);

  Staging staging;
  pass_tensors(call, staging, args);
  const OptionalTensor workspace = attach_workspace(p.device, op == Op::kPost ? 0 : p.workspace_bytes, args);
  staging.run([&] {
    check(call.comm ? sennit_comm_post_pre(*call.comm, &args) : kEntryPoints[static_cast<size_t>(op)](&args));
  });
}

}  // namespace

void run(Op op, Call& call) {
  const Problem problem = measure(op, call);
  DeviceScope scope(problem.device);
  widen_shared_scale(problem, call);
  launch(op, problem, call, scope.stream());
}

void run(Op op, Call& call, Returns returns) {
  check_returns(returns);
  const Problem problem = measure(op, call);
  DeviceScope scope(problem.device);
  allocate_outputs(op, problem, returns, call);
  launch(op, problem, call, scope.stream());
}

}  // namespace sennit::binding::mhc
