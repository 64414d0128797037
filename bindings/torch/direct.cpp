#include "direct.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>

namespace sennit::binding {

bool python::find_api() {
  bool found = true;
#define SENNIT_FIND(name, ...)                                                 \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(RTLD_DEFAULT, #name)); \
  found = found && api.name != nullptr;
  SENNIT_PYTHON_FUNCTIONS(SENNIT_FIND)
#undef SENNIT_FIND
  return found;
}

namespace direct {
namespace {

using python::api;
using python::Declined;

// DLPackExchangeAPI, as far as it is used. The headers that a build may find are older than it.
struct Exchange {
  DLPackVersion version;
  std::array<void*, 4> unused;
  int (*view)(Object* tensor, DLTensor* out);
};

// What sennit/_direct.py passes to `configure`, in this order. It keeps them alive.
struct Given {
  Object *none, *float_type, *int_type, *bool_type, *runtime_error;
  Object *tensor_type, *parameter_type, *exchange;
  Object *is_grad_enabled, *requires_grad, *is_neg, *storage_offset, *dtype;
  Object *empty_on_cpu, *empty_on_gpu;
  Object* watchers;  // functions, of which one is true while anything watches the ops
  Object* samples;   // a tensor of each type that may be allocated
};

struct Torch : Given {
  int (*view)(Object*, DLTensor*);
  std::vector<Object*> watching;
  std::vector<std::pair<DLDataType, Object*>> types;
};

Torch known;

Object* type_of(Object* value) { return Ref(api.PyObject_Type(value)).get(); }  // `value` keeps it alive

DLTensor view_of(Object* tensor) {
  DLTensor view;
  if (known.view(tensor, &view) != 0) throw Declined{};
  const DLDeviceType place = view.device.device_type;
  if (place != kDLCPU && place != kDLCUDA && place != kDLROCM) throw Declined{};
  if (place == kDLCPU) view.device = kCpu;
  return view;
}

int64_t integer(Object* value) {
  if (type_of(value) != known.int_type) throw Declined{};
  const int64_t number = api.PyLong_AsLongLong(value);
  if (number == -1 && api.PyErr_Occurred() != nullptr) throw Declined{};
  return number;
}

std::vector<Object*> items(Object* tuple) {
  std::vector<Object*> all(static_cast<size_t>(api.PyTuple_Size(tuple)));
  for (ptrdiff_t i = 0; Object*& item : all) item = api.PyTuple_GetItem(tuple, i++);
  return all;
}

bool same(DLDataType a, DLDataType b) { return a.code == b.code && a.bits == b.bits; }

// The arguments of PyTorch's allocators.
Ref new_request(DLDataType type, const Layout& layout) {
  const auto found =
      std::ranges::find_if(known.types, [type](const auto& pair) { return same(pair.first, type); });
  if (found == known.types.end()) throw Declined{};
  const auto number = [](int64_t value) { return Ref(api.PyLong_FromLongLong(value)); };
  std::array parts{python::tuple(layout.sizes(), number), python::tuple(layout.strides(), number),
                   Ref::to(found->second)};
  return python::tuple(parts, [](Ref& part) { return std::move(part); });
}

// A model asks for the same few, layer after layer. A thread's last ones outlive it, since it may end
// without Python's lock.
Ref request_for(DLDataType type, const Layout& layout) {
  struct Recent {
    DLDataType type;
    std::optional<Layout> layout;
    Object* request;
  };
  thread_local std::array<Recent, 8> recent{};
  thread_local size_t made = 0;
  for (const Recent& one : recent) {
    if (same(one.type, type) && one.layout == layout) return Ref::to(one.request);
  }
  Ref request = new_request(type, layout);
  const Recent oldest =
      std::exchange(recent.at(made++ % recent.size()), {type, layout, Ref::to(request.get()).release()});
  if (oldest.layout) api.Py_DecRef(oldest.request);
  return request;
}

// Returns None unless direct calls can be served.
Object* configure(Object* /*self*/, Object* const* values, ptrdiff_t count) {
  std::array<Object*, sizeof(Given) / sizeof(Object*)> given{};
  std::copy_n(values, std::min(count, std::ssize(given)), given.begin());
  static_cast<Given&>(known) = std::bit_cast<Given>(given);
  try {
    const auto* exchange =
        static_cast<Exchange*>(api.PyCapsule_GetPointer(known.exchange, "dlpack_exchange_api"));
    if (exchange == nullptr || exchange->version.major != 1 || exchange->view == nullptr) throw Declined{};
    known.view = exchange->view;
    known.watching = items(known.watchers);
    known.types.clear();
    for (Object* sample : items(known.samples)) {
      known.types.emplace_back(view_of(sample).dtype,
                               Ref(api.PyObject_GetAttr(sample, known.dtype)).release());
    }
    return Ref::to(known.tensor_type).release();
  } catch (const Declined&) {
    api.PyErr_Clear();
    return Ref::to(known.none).release();
  }
}

// The addresses of `configure`'s method and then of the ops', or none outside Python.
void methods(Stack& stack) {
  static constexpr python::Method kConfigure{"configure", configure};
  std::vector<int64_t> addresses;
  if (python::find_api()) {
    addresses.push_back(reinterpret_cast<intptr_t>(&kConfigure));
    for (const python::Method& method : mhc_methods())
      addresses.push_back(reinterpret_cast<intptr_t>(&method));
  }
  stack.give(addresses);
}

}  // namespace

Arguments::Arguments(std::span<Object* const> values)
    : values_(values), grad_enabled_(is_true(python::call(known.is_grad_enabled))) {
  if (std::ranges::any_of(known.watching, [](Object* watcher) { return is_true(python::call(watcher)); })) {
    throw Declined{};
  }
}

Object* Arguments::next() {
  if (values_.empty()) throw Declined{};
  Object* value = values_.front();
  values_ = values_.subspan(1);
  return value;
}

// A subclass may stand for anything, as a fake tensor does.
PythonTensor Arguments::tensor(Object* value) const {
  const Object* type = type_of(value);
  if ((type != known.tensor_type && type != known.parameter_type) ||
      (grad_enabled_ && is_true(Ref(api.PyObject_GetAttr(value, known.requires_grad))))) {
    throw Declined{};
  }
  // Such a view stands for its memory's negation, as z.conj().imag does.
  if (is_true(python::call(known.is_neg, value))) throw Declined{};
  const DLTensor view = view_of(value);
  if (lacks_memory(view, api.PyLong_AsLongLong(python::call(known.storage_offset, value).get())))
    throw Declined{};
  return {Ref::to(value), view};
}

template <>
PythonTensor Arguments::take() {
  return tensor(next());
}

template <>
std::optional<PythonTensor> Arguments::take() {
  Object* value = next();
  return value == known.none ? std::nullopt : std::optional(tensor(value));
}

template <>
double Arguments::take() {
  Object* value = next();
  if (type_of(value) == known.float_type) return api.PyFloat_AsDouble(value);
  return static_cast<double>(integer(value));
}

template <>
int64_t Arguments::take() {
  return integer(next());
}

template <>
bool Arguments::take() {
  Object* value = next();
  if (type_of(value) != known.bool_type) throw Declined{};
  return api.PyObject_IsTrue(value) != 0;
}

PythonTensor allocate(DLDevice device, DLDataType type, const Layout& layout) {
  Object* make = device.device_type == kDLCPU ? known.empty_on_cpu : known.empty_on_gpu;
  Ref made(api.PyObject_Call(make, request_for(type, layout).get(), nullptr));
  const DLTensor view = view_of(made.get());
  return {std::move(made), view};
}

Ref result(std::optional<PythonTensor>& tensor) {
  return tensor ? std::move(tensor->object) : Ref::to(known.none);
}

Object* serve(Ref (*op)(Arguments&), std::span<Object* const> values) noexcept {
  try {
    Arguments arguments(values);
    return op(arguments).release();
  } catch (const Error& error) {
    // The op finds these again, and words them for Python. It would not find a kernel's timeout twice.
    constexpr std::array kLasting{SENNIT_INVALID_VALUE, SENNIT_INVALID_TYPE, SENNIT_OUT_OF_MEMORY};
    if (std::ranges::count(kLasting, error.status()) == 0) {
      api.PyErr_SetString(known.runtime_error, error.what());
      return nullptr;
    }
  } catch (...) {
    api.PyErr_Clear();
  }
  api.Py_IncRef(known.none);
  return known.none;
}

}  // namespace direct

STABLE_TORCH_LIBRARY_FRAGMENT(sennit, library) { library.def("_direct_methods() -> int[]"); }

STABLE_TORCH_LIBRARY_IMPL(sennit, CompositeExplicitAutograd, library) {
  library.impl("_direct_methods", boxed<direct::methods>);
}

}  // namespace sennit::binding
