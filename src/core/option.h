// A number that a caller may give an op. The op's check and its torch declaration read the same row.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/status.h"

namespace sennit {

struct Option {
  const char* name;
  double fallback;
  double least = -INFINITY;  // an integer has both bounds, and one from 0 to 1 is a flag
  double most = INFINITY;
  int revision = 0;  // of the op that first had it: one more than the last release's highest

  [[nodiscard]] bool is_from_0_to_1() const { return least == 0 && most == 1; }

  // The caller's value, or else the default.
  template <class T>
  [[nodiscard]] T checked(const T* given) const {
    if (given == nullptr) return static_cast<T>(fallback);
    const T value = *given;
    if (std::isfinite(value) && value >= least && value <= most) return value;
    refuse(value);
  }

 private:
  template <class T>
  [[noreturn]] void refuse(T value) const {
    if (!std::isfinite(value))
      fail(SENNIT_INVALID_VALUE, "{}: expected a finite number, got {}", name, value);
    if (std::isinf(most)) fail(SENNIT_INVALID_VALUE, "{}: expected at least {}, got {}", name, least, value);
    if (std::is_integral_v<T> && is_from_0_to_1())
      fail(SENNIT_INVALID_VALUE, "{}: expected 0 or 1, got {}", name, value);
    fail(SENNIT_INVALID_VALUE, "{}: expected {} to {}, got {}", name, least, most, value);
  }
};

}  // namespace sennit
