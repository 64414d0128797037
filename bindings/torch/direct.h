// Calls that come straight from Python. PyTorch's dispatcher costs several times what a launch does, and a
// plain eager call needs nothing of it. A direct call serves only such calls. It declines every other, wrong
// ones included, with nothing written, and Python then calls the op.
#pragma once

#include "python.h"
#include "runtime.h"

namespace sennit::binding::direct {

using python::Object;
using python::Ref;

struct PythonTensor {
  Ref object;
  DLTensor view;
};

// A call's arguments, taken in the op's order as from a Stack. Anything but a plain value is declined.
class Arguments {
 public:
  // Declines if anything is watching PyTorch's ops.
  explicit Arguments(std::span<Object* const> values);

  template <class T>
  T take();

 private:
  Object* next();
  [[nodiscard]] PythonTensor tensor(Object* value) const;

  std::span<Object* const> values_;
  bool grad_enabled_;
};

template <>
PythonTensor Arguments::take();
template <>
std::optional<PythonTensor> Arguments::take();
template <>
double Arguments::take();
template <>
int64_t Arguments::take();
template <>
bool Arguments::take();

// In place of a Staging: what the C ABI refuses is declined.
struct Views {
  static const DLTensor* input(const char* /*name*/, const std::optional<PythonTensor>& tensor,
                               auto... /*form*/) {
    return tensor ? &tensor->view : nullptr;
  }
  static const DLTensor* output(const char* name, const std::optional<PythonTensor>& tensor,
                                auto... /*form*/) {
    return input(name, tensor);
  }
};

// From PyTorch's allocator. A GPU must be the current one.
PythonTensor allocate(DLDevice device, DLDataType type, const Layout& layout);

// The tensor, or None.
Ref result(std::optional<PythonTensor>& tensor);

// Runs `op` as a Python function, which returns None where it declines.
Object* serve(Ref (*op)(Arguments&), std::span<Object* const> values) noexcept;

template <Ref (*op)(Arguments&)>
Object* function(Object* /*self*/, Object* const* values, ptrdiff_t count) {
  return serve(op, {values, static_cast<size_t>(count)});
}

// In the order of mhc::Op.
std::span<const python::Method> mhc_methods();

}  // namespace sennit::binding::direct
