#include "shims/shim.h"

#include <cstdio>

#include "runtime/torch_call.h"

namespace sennit::binding {
namespace {

// Of fixed size, so that running out of memory can be reported too.
using Text = std::array<char, 2048>;
thread_local Text last_error{};

// A new handle, since the caller's is borrowed.
OptionalTensor share(const void* tensor) {
  if (tensor == nullptr) return Tensor();  // which the op refuses by name
  AtenTensorHandle owned = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_new_tensor_handle(static_cast<AtenTensorHandle>(const_cast<void*>(tensor)), &owned));
  return Tensor(owned);
}

// aoti.h gives the rules.
struct WordReader {
  const Word* next;

  template <class T>
  std::optional<T> read(bool is_optional) {
    const Word word = *next++;
    if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
      const int64_t count = (next++)->whole;
      if (word.pointer == nullptr) return std::nullopt;
      const int64_t* first = *static_cast<const int64_t* const*>(word.pointer);
      return first != nullptr && count > 0 ? T(first, first + count) : T();
    } else if constexpr (std::is_same_v<T, Tensor>) {
      return is_optional ? optional_tensor(word.pointer) : share(word.pointer);
    } else {
      using InC = std::conditional_t<std::is_same_v<T, bool>, int32_t, T>;
      if (!is_optional)
        return std::is_same_v<T, double> ? static_cast<T>(word.real) : static_cast<T>(word.whole);
      if (word.pointer == nullptr) return std::nullopt;
      return static_cast<T>(*static_cast<const InC*>(word.pointer));
    }
  }

  std::vector<OptionalTensor> read_tensors(const Field& field) {
    const auto* first = static_cast<const void* const*>((next++)->pointer);
    const int64_t count = (next++)->whole;
    std::vector<OptionalTensor> list;
    for (int64_t i = 0; first != nullptr && i < count; ++i) {
      list.push_back(field.is_optional ? optional_tensor(first[i]) : share(first[i]));
    }
    return list;
  }

  static OptionalTensor optional_tensor(const void* place) {
    return place != nullptr ? share(*static_cast<const AtenTensorHandle*>(place)) : std::nullopt;
  }
};

void run(const Signature& signature, int revision, WordReader reader) {
  TorchCall call(signature);
  for (const Field* field : signature.arguments) {
    if (field->revision <= revision) call.take(*field, reader);
  }
  for (const OptionalTensor& result : call.run()) {
    auto* place = static_cast<AtenTensorHandle*>(const_cast<void*>((reader.next++)->pointer));
    if (place == nullptr) continue;
    *place = nullptr;
    if (result) TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(result->get(), place));
  }
}

// Printed as well as kept, because the generated code passes on nothing but the call's source text.
int32_t report(size_t signature, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", signatures()[signature].name.c_str(),
                message);
  std::fprintf(stderr, "%s\n", last_error.data());
  return AOTI_TORCH_FAILURE;
}

}  // namespace

int32_t call_from_shim(size_t signature, int revision, std::initializer_list<Word> words) noexcept {
  try {
    run(signatures()[signature], revision, {words.begin()});
    return AOTI_TORCH_SUCCESS;
  } catch (const Error& error) {
    Text text{};
    std::snprintf(text.data(), text.size(), "%s (Sennit status %d)", error.what(), error.status());
    return report(signature, text.data());
  } catch (const std::exception& error) {
    return report(signature, error.what());
  } catch (...) {
    return report(signature, "an unknown exception");
  }
}

}  // namespace sennit::binding

const char* sennit_aoti_last_error() { return sennit::binding::last_error.data(); }
