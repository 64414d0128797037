// Registers every declared op with PyTorch's dispatcher.
#include "runtime/torch_call.h"

namespace sennit::binding {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

// Reading a value takes its ownership.
struct StackReader {
  StableIValue* next;

  template <class T>
  std::optional<T> read(bool is_optional) {
    return is_optional ? to<std::optional<T>>(*next++) : to<T>(*next++);
  }

  std::vector<OptionalTensor> read_tensors(const Field& field) {
    if (field.is_optional) return to<std::vector<OptionalTensor>>(*next++);
    const auto list = to<std::vector<Tensor>>(*next++);
    return {list.begin(), list.end()};
  }
};

void run(const Signature& signature, StableIValue* stack) {
  TorchCall call(signature);
  StackReader reader{stack};
  std::exception_ptr refusal;
  for (const Field* field : signature.arguments) {
    try {
      call.take(*field, reader);
    } catch (const Error&) {  // the rest must still be read, or they would leak
      if (!refusal) refusal = std::current_exception();
    }
  }
  if (refusal) std::rethrow_exception(refusal);
  for (size_t i = 0; const OptionalTensor& result : call.run()) {
    stack[i] = signature.results[i]->may_be_left_out() ? from(result) : from(result.value());
    ++i;
  }
}

// Only an exception's text reaches Python, so the status ends it.
[[gnu::noinline]] void run_boxed(size_t index, StableIValue* stack) {
  try {
    run(signatures()[index], stack);
  } catch (const Error& error) {
    throw std::runtime_error(fmt::format("{} (Sennit status {})", error.what(), error.status()));
  }
}

// The stable ABI gives a kernel no context, so each signature needs a function of its own.
constexpr size_t kMostSignatures = 96;
constexpr auto kKernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{+[](StableIValue* stack, uint64_t, uint64_t) { run_boxed(kIndex, stack); }...};
}(std::make_index_sequence<kMostSignatures>());

void implement(torch::stable::detail::StableLibrary& library) {
  for (size_t i = 0; i < signatures().size(); ++i) library.impl(signatures()[i].name.c_str(), kKernels.at(i));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sennit, library) {
  for (const Signature& signature : signatures()) library.def(signature.schema().c_str());
}

STABLE_TORCH_LIBRARY_IMPL(sennit, CPU, library) { implement(library); }

STABLE_TORCH_LIBRARY_IMPL(sennit, CUDA, library) { implement(library); }

}  // namespace sennit::binding
