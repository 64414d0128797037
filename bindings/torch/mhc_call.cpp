#include "mhc_call.h"

#include <string_view>

namespace sennit::binding::mhc {
namespace {

constexpr int64_t kSharedTile = 128;  // the shared expert's scales are permuted within this many rows

// In the order of Op.
constexpr std::array kEntryPoints{sennit_mhc_post_pre, sennit_mhc_pre, sennit_mhc_expand_pre, sennit_mhc_post,
                                  sennit_mhc_head};

int64_t streams_of(const DLTensor& fn) {
  for (int64_t n = 1; n <= SENNIT_MHC_MAX_STREAMS; ++n) {
    if (fn.ndim == 2 && fn.shape[0] == n * (n + 2)) return n;
  }
  fail(SENNIT_INVALID_VALUE, "fn: expected shape [n (n + 2), n hidden] for 1 to {} streams, got [{}]",
       SENNIT_MHC_MAX_STREAMS, fmt::join(shape_of(fn), ", "));
}

Problem measure(Op op, const Call& call) {
  const bool expands = op == Op::kExpandPre;
  const DLTensor rows = required_view(expands ? "x" : "residual", expands ? call.x : call.residual);
  const DLTensor x = call.x ? view_of("x", *call.x) : rows;
  const DLTensor fn = expands ? required_view("fn", call.fn) : rows;
  return mhc::measure(op, call.x ? &x : nullptr, rows, &fn);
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

template <class T>
const T* pointer_to(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

std::optional<int32_t> narrowed(const char* name, std::optional<int64_t> value) {
  return value ? std::optional(narrow(name, *value)) : std::nullopt;
}

void launch(Op op, const Problem& p, const Call& call, void* stream) {
  Arguments args(call, stream);
  Staging staging;
  pass_tensors(call, staging, args);
  const OptionalTensor workspace = attach_workspace(p.device, p.workspace_bytes, args);
  staging.run([&] { check(call.comm ? sennit_comm_post_pre(*call.comm, &args) : args.enter(op)); });
}

}  // namespace

Problem measure(Op op, const DLTensor* x, const DLTensor& rows, const DLTensor* fn) {
  const bool expands = op == Op::kExpandPre;
  const char* name = expands ? "x" : "residual";
  const Dims shape = shape_of(rows);
  const size_t inner = expands ? 1 : 2;
  if (shape.size() < inner) {
    fail(SENNIT_INVALID_VALUE, "{}: expected shape [..., {}hidden], got [{}]", name,
         expands ? "" : "streams, ", fmt::join(shape, ", "));
  }
  Problem p{.device = rows.device,
            .type = x != nullptr ? x->dtype : rows.dtype,
            .leading = shape.first(shape.size() - inner),
            .tokens = 1,
            .streams = expands ? streams_of(*fn) : shape[shape.size() - 2],
            .hidden = shape.back(),
            .workspace_bytes = 0};
  for (const int64_t size : p.leading) p.tokens *= size;
  const sennit_status status =
      sennit_mhc_workspace_size(p.device, p.type, p.tokens, p.streams, p.hidden, &p.workspace_bytes);
  if (status != SENNIT_OK) {
    // The message names that function's argument. Name the tensor that it came from.
    const std::string_view message = sennit_last_error();
    fail(status, "{}:{}", status == SENNIT_INVALID_TYPE && x != nullptr ? "x" : name,
         message.substr(message.find(':') + 1));
  }
  if (op == Op::kPost) p.workspace_bytes = 0;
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

Arguments::Arguments(const Numbers& numbers, void* on)
    : sinkhorn_iters_(narrowed("sinkhorn_iters", numbers.sinkhorn_iters)),
      shared_block_m_(narrowed("shared_block_m", numbers.shared_block_m)) {
  stream = on;
  shared_block_m = pointer_to(shared_block_m_);
  rms_eps = pointer_to(numbers.rms_eps);
  pre_eps = pointer_to(numbers.pre_eps);
  post_scale = pointer_to(numbers.post_scale);
  sinkhorn_eps = pointer_to(numbers.sinkhorn_eps);
  sinkhorn_iters = pointer_to(sinkhorn_iters_);
  norm_eps = pointer_to(numbers.norm_eps);
  norm_scale = pointer_to(numbers.norm_scale);
}

sennit_status Arguments::enter(Op op) const { return kEntryPoints.at(static_cast<size_t>(op))(this); }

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
  allocate_outputs(op, problem, returns, call, [&problem](DLDataType type, const Layout& layout) {
    return empty(problem.device, type, layout);
  });
  launch(op, problem, call, scope.stream());
}

}  // namespace sennit::binding::mhc
