// How a shim reaches its op. Going through the dispatcher would lose an error's text, and in a Python
// process would enter the op's autograd kernel, which is Python.
#pragma once

#include <sennit/aoti.h>

#include <initializer_list>

namespace sennit::binding {

// One of a shim's C arguments.
union Word {
  Word(const void* value) : pointer(value) {}  // NOLINT(*explicit*)
  Word(double value) : real(value) {}          // NOLINT(*explicit*)
  Word(int64_t value) : whole(value) {}        // NOLINT(*explicit*)
  Word(int32_t value) : whole(value) {}        // NOLINT(*explicit*)

  const void* pointer;
  double real;
  int64_t whole;
};

// Calls one of signatures(), with the arguments that it had in `revision`.
int32_t call_from_shim(size_t signature, int revision, std::initializer_list<Word> words) noexcept;

}  // namespace sennit::binding
