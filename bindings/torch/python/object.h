// Python's objects, through its limited API.
#pragma once

#include <Python.h>

#include <iterator>
#include <string>
#include <utility>
#include <vector>

namespace sennit::binding::python {

// Thrown where a function of the API has failed, and so has set Python's error.
struct Raised {};

// Owns one reference.
class Ref {
 public:
  // Takes what a function of the API returned, and throws if that is its failure.
  explicit Ref(PyObject* owned) : object_(owned) {
    if (owned == nullptr) throw Raised{};
  }
  Ref() = default;
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref to(PyObject* borrowed) {
    Py_XINCREF(borrowed);
    return Ref(borrowed);
  }

  [[nodiscard]] PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

template <class... Arguments>
Ref call(PyObject* function, Arguments*... arguments) {
  return Ref(PyObject_CallFunctionObjArgs(function, arguments..., static_cast<PyObject*>(nullptr)));
}

inline bool is_true(PyObject* value) {
  if (value == Py_False) return false;
  const int truth = PyObject_IsTrue(value);
  if (truth < 0) throw Raised{};
  return truth != 0;
}

inline int64_t to_integer(PyObject* value) {
  const int64_t number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred() != nullptr) throw Raised{};
  return number;
}

inline std::string to_text(PyObject* value) {
  const Ref text(PyObject_Str(value));
  const char* bytes = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (bytes == nullptr) throw Raised{};
  return bytes;
}

inline Ref from_text(const std::string& text) { return Ref(PyUnicode_FromString(text.c_str())); }

inline std::vector<Ref> items(PyObject* sequence) {
  const Ref all(PySequence_Tuple(sequence));
  std::vector<Ref> each(PyTuple_Size(all.get()));
  for (Py_ssize_t i = 0; Ref& item : each) item = Ref::to(PyTuple_GetItem(all.get(), i++));
  return each;
}

// Of the new references that `convert` gives for each of `values`.
template <class Values, class Convert>
Ref tuple(Values&& values, const Convert& convert) {
  Ref made(PyTuple_New(std::ssize(values)));
  Py_ssize_t index = 0;
  for (auto&& value : values) PyTuple_SetItem(made.get(), index++, convert(value).release());
  return made;
}

template <class... Refs>
Ref tuple_of(const Refs&... values) {
  return Ref(PyTuple_Pack(sizeof...(values), values.get()...));
}

// Lets other Python threads run for its lifetime.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace sennit::binding::python
