// The collectives' schemas. `comm` is a sennit_comm. The fused boundary's are with the mHC ops'.
#include <vector>

#include "staging.h"

namespace sennit::binding::comm {
namespace {

// In the order of SENNIT_COMM_ALL_REDUCE and the rest.
constexpr std::array kEntryPoints{sennit_comm_all_reduce, sennit_comm_all_gather, sennit_comm_reduce_scatter};

struct Call {
  OptionalTensor x;
  sennit_comm comm = 0;
  int64_t dim = 0;
};

Types types_of(int64_t op) { return op == SENNIT_COMM_ALL_GATHER ? Types::kAny : Types::kNumbers; }

DLTensor view_of_x(int64_t op, const OptionalTensor& x) {
  return view_of("x", x.value_or(Tensor()), false, types_of(op));
}

Call take_call(int op, Stack& stack) {
  Call call{.x = stack.take<Tensor>(), .comm = static_cast<sennit_comm>(stack.take<int64_t>())};
  if (op != SENNIT_COMM_ALL_REDUCE) call.dim = stack.take<int64_t>();
  return call;
}

void run(int op, const Call& call, const OptionalTensor& out, void* stream) {
  Staging staging(types_of(op));
  sennit::comm::Args args;
  args.stream = stream;
  args.x = staging.input("x", call.x, Form::kElements);
  args.out = staging.output("out", out, Form::kElements);
  args.dim = narrow("dim", call.dim);
  staging.run([&] { check(kEntryPoints.at(op)(call.comm, &args)); });
}

// The C ABI judges `dim`, and whether it divides.
std::vector<int64_t> output_shape(int op, Dims x, int64_t dim, int64_t world_size) {
  if (world_size < 1 || world_size > SENNIT_COMM_MAX_RANKS) {
    fail(SENNIT_INVALID_VALUE, "world_size: expected 1 to {}, got {}", SENNIT_COMM_MAX_RANKS, world_size);
  }
  std::vector<int64_t> shape(x.begin(), x.end());
  if (dim < -std::ssize(x) || dim >= std::ssize(x)) return shape;
  int64_t& size = shape[dim < 0 ? dim + x.size() : dim];
  size = op == SENNIT_COMM_ALL_GATHER ? size * world_size : size / world_size;
  return shape;
}

template <int op>
void collective(Stack& stack) {
  const Call call = take_call(op, stack);
  const int64_t world_size = op == SENNIT_COMM_ALL_REDUCE ? 1 : stack.take<int64_t>();
  const DLTensor x = view_of_x(op, call.x);
  DeviceScope scope(x.device);
  const Tensor out = empty(x.device, x.dtype, output_shape(op, shape_of(x), call.dim, world_size));
  run(op, call, out, scope.stream());
  stack.give(out);
}

template <int op>
void collective_out(Stack& stack) {
  const Call call = take_call(op, stack);
  const OptionalTensor out = stack.take<Tensor>();
  DeviceScope scope(view_of_x(op, call.x).device);
  run(op, call, out, scope.stream());
}

void agree(Stack& stack) {
  const auto tensor = stack.take<Tensor>();
  const auto comm = static_cast<sennit_comm>(stack.take<int64_t>());
  const auto dim = stack.take<int64_t>();
  const auto op = stack.take<int64_t>();
  const DLTensor x = view_of_x(op, tensor);
  DeviceScope scope(x.device);
  sennit::comm::Args args;
  args.stream = scope.stream();
  args.x = &x;
  args.dim = narrow("dim", dim);
  check(sennit_comm_agree(comm, narrow("op", op), &args));
}

void spoil(Stack& stack) {
  const auto tensor = stack.take<Tensor>();
  const auto comm = static_cast<sennit_comm>(stack.take<int64_t>());
  const DLTensor out = view_of("out", tensor, true, Types::kAny);
  DeviceScope scope(out.device);
  sennit::comm::Args args;
  args.stream = scope.stream();
  args.out = &out;
  check(sennit_comm_spoil(comm, &args));
}

struct Definition {
  const char* name;
  const char* signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

constexpr const char* kSplit = "(Tensor x, int comm, int dim, int world_size) -> Tensor";
constexpr const char* kSplitOut = "(Tensor x, int comm, int dim, Tensor(a!) out) -> ()";
constexpr std::array kDefinitions = std::to_array<Definition>({
    {"sennit_comm_all_reduce", "(Tensor x, int comm) -> Tensor", boxed<collective<SENNIT_COMM_ALL_REDUCE>>},
    {"sennit_comm_all_reduce_out", "(Tensor x, int comm, Tensor(a!) out) -> ()",
     boxed<collective_out<SENNIT_COMM_ALL_REDUCE>>},
    {"sennit_comm_all_gather", kSplit, boxed<collective<SENNIT_COMM_ALL_GATHER>>},
    {"sennit_comm_all_gather_out", kSplitOut, boxed<collective_out<SENNIT_COMM_ALL_GATHER>>},
    {"sennit_comm_reduce_scatter", kSplit, boxed<collective<SENNIT_COMM_REDUCE_SCATTER>>},
    {"sennit_comm_reduce_scatter_out", kSplitOut, boxed<collective_out<SENNIT_COMM_REDUCE_SCATTER>>},
    {"sennit_comm_agree", "(Tensor x, int comm, int dim, int op) -> ()", boxed<agree>},
    {"sennit_comm_spoil", "(Tensor(a!) out, int comm) -> ()", boxed<spoil>},
});

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sennit, library) {
  for (const Definition& op : kDefinitions) library.def(fmt::format("{}{}", op.name, op.signature).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(sennit, CPU, library) {
  for (const Definition& op : kDefinitions) library.impl(op.name, op.kernel);
}

STABLE_TORCH_LIBRARY_IMPL(sennit, CUDA, library) {
  for (const Definition& op : kDefinitions) library.impl(op.name, op.kernel);
}

}  // namespace sennit::binding::comm
