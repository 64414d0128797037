// The little of Python's stable ABI that a direct call needs. It is looked up at run time, so the binding
// needs no Python to build or to load, and serves every version.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>

namespace sennit::binding::python {

struct Object;

#define SENNIT_PYTHON_FUNCTIONS(F)                       \
  F(Py_IncRef, void, Object*)                            \
  F(Py_DecRef, void, Object*)                            \
  F(PyErr_Clear, void)                                   \
  F(PyErr_Occurred, Object*)                             \
  F(PyErr_SetString, void, Object*, const char*)         \
  F(PyEval_RestoreThread, void, void*)                   \
  F(PyEval_SaveThread, void*)                            \
  F(PyFloat_AsDouble, double, Object*)                   \
  F(PyLong_AsLongLong, long long, Object*)               \
  F(PyLong_FromLongLong, Object*, long long)             \
  F(PyObject_Call, Object*, Object*, Object*, Object*)   \
  F(PyObject_CallFunctionObjArgs, Object*, Object*, ...) \
  F(PyObject_GetAttr, Object*, Object*, Object*)         \
  F(PyObject_IsTrue, int, Object*)                       \
  F(PyObject_Type, Object*, Object*)                     \
  F(PyTuple_GetItem, Object*, Object*, ptrdiff_t)        \
  F(PyTuple_New, Object*, ptrdiff_t)                     \
  F(PyTuple_SetItem, int, Object*, ptrdiff_t, Object*)   \
  F(PyTuple_Size, ptrdiff_t, Object*)                    \
  F(PyCapsule_GetPointer, void*, Object*, const char*)

struct Api {
#define SENNIT_DECLARE(name, result, ...) result (*name)(__VA_ARGS__);
  SENNIT_PYTHON_FUNCTIONS(SENNIT_DECLARE)
#undef SENNIT_DECLARE
};

inline Api api{};

// Fills `api`. False if this process lacks any of it.
bool find_api();

// PyMethodDef, for a function with the calling convention METH_FASTCALL.
struct Method {
  const char* name;
  Object* (*function)(Object* self, Object* const* arguments, ptrdiff_t count);
  int flags = 0x80;
  const char* doc = nullptr;
};

// Thrown to give up. Python's error, if there is one, is still set.
struct Declined {};

// Owns one reference.
class Ref {
 public:
  // Takes what a function of the API returned, and throws if that is its failure.
  explicit Ref(Object* owned) : object_(owned) {
    if (owned == nullptr) throw Declined{};
  }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr) api.Py_DecRef(object_);
  }

  static Ref to(Object* borrowed) {
    api.Py_IncRef(borrowed);
    return Ref(borrowed);
  }

  [[nodiscard]] Object* get() const { return object_; }
  Object* release() { return std::exchange(object_, nullptr); }

 private:
  Object* object_;
};

template <class... Arguments>
Ref call(Object* function, Arguments*... arguments) {
  return Ref(api.PyObject_CallFunctionObjArgs(function, arguments..., static_cast<Object*>(nullptr)));
}

// An error counts as true.
inline bool is_true(const Ref& value) { return api.PyObject_IsTrue(value.get()) != 0; }

// Of the new references that `convert` gives for each of `values`.
template <class Values, class Convert>
Ref tuple(Values&& values, const Convert& convert) {
  Ref made(api.PyTuple_New(std::ssize(values)));
  ptrdiff_t index = 0;
  for (auto&& value : values) api.PyTuple_SetItem(made.get(), index++, convert(value).release());
  return made;
}

// Lets other Python threads run for its lifetime.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { api.PyEval_RestoreThread(thread_); }

 private:
  void* thread_ = api.PyEval_SaveThread();
};

}  // namespace sennit::binding::python
