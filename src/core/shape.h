// Sizes and shapes, in which an op states its outputs once: for its checks, for allocation and for tracing.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/status.h"

namespace sennit {

using Dims = std::span<const int64_t>;

class Size;

// The arithmetic of a compiler that traces a model before its sizes are known.
class Symbols {
 public:
  enum class Operation : uint8_t { kAdd, kMultiply, kDivide, kRemainder, kMax, kEqual };

  // kEqual gives 0 or 1, which the compiler from then on assumes.
  virtual Size apply(Operation operation, Size a, Size b) = 0;
  virtual std::string text(Size symbol) = 0;

 protected:
  ~Symbols() = default;
};

// A number that is not negative, or a symbol that stands for one.
class Size {
 public:
  Size(int64_t value = 0) : value_(value) {}  // NOLINT(*explicit*)
  // Given `symbols`, a negative `code` names one of them.
  Size(int64_t code, Symbols* symbols) : value_(code), symbols_(code < 0 ? symbols : nullptr) {}

  [[nodiscard]] bool is_known() const { return symbols_ == nullptr; }
  // The number, or else the symbol's code.
  [[nodiscard]] int64_t value() const { return value_; }
  // False for a symbol, so that asking makes the compiler assume nothing.
  [[nodiscard]] bool is_known_outside(int64_t least, int64_t most) const {
    return is_known() && (value_ < least || value_ > most);
  }

  friend Size operator+(Size a, Size b) { return known(a, b) ? a.value_ + b.value_ : trace(kAdd, a, b); }
  friend Size operator*(Size a, Size b) { return known(a, b) ? a.value_ * b.value_ : trace(kMultiply, a, b); }
  friend Size operator/(Size a, Size b) { return known(a, b) ? a.value_ / b.value_ : trace(kDivide, a, b); }
  friend Size operator%(Size a, Size b) {
    return known(a, b) ? a.value_ % b.value_ : trace(kRemainder, a, b);
  }
  friend Size larger(Size a, Size b) {
    return known(a, b) ? std::max(a.value_, b.value_) : trace(kMax, a, b);
  }
  friend bool operator==(Size a, Size b) {
    return known(a, b) ? a.value_ == b.value_ : trace(kEqual, a, b).value_ != 0;
  }
  friend std::string format_as(Size size) {
    return size.is_known() ? std::to_string(size.value_) : size.symbols_->text(size);
  }

 private:
  using enum Symbols::Operation;

  static bool known(Size a, Size b) { return a.is_known() && b.is_known(); }
  static Size trace(Symbols::Operation operation, Size a, Size b) {
    return (a.is_known() ? b : a).symbols_->apply(operation, a, b);
  }

  int64_t value_;
  Symbols* symbols_ = nullptr;
};

// How many groups of `length` cover `size`.
inline Size groups_of(int64_t length, Size size) { return (size + (length - 1)) / length; }

// A tensor's sizes, or some of them. It borrows them.
class Sizes {
 public:
  Sizes(Dims codes = {}, Symbols* symbols = nullptr)
      : codes_(codes), symbols_(symbols) {}  // NOLINT(*explicit*)

  [[nodiscard]] size_t rank() const { return codes_.size(); }
  Size operator[](size_t d) const { return {codes_[d], symbols_}; }
  [[nodiscard]] Size back() const { return (*this)[rank() - 1]; }
  [[nodiscard]] Sizes first(size_t count) const { return {codes_.first(count), symbols_}; }
  [[nodiscard]] Sizes after(size_t count) const { return {codes_.subspan(count), symbols_}; }

  [[nodiscard]] Size product() const {
    Size all = 1;
    for (size_t d = 0; d < rank(); ++d) all = all * (*this)[d];
    return all;
  }

 private:
  Dims codes_;
  Symbols* symbols_;
};

// [head..., middle..., tail...], without the heap.
class TensorShape {
 public:
  TensorShape(Sizes head = {}, std::initializer_list<Size> middle = {},
              Sizes tail = {})  // NOLINT(*explicit*)
      : head_(head), tail_(tail) {
    for (const Size size : middle) middle_.at(count_++) = size;
  }

  [[nodiscard]] size_t rank() const { return head_.rank() + count_ + tail_.rank(); }
  Size operator[](size_t d) const {
    if (d < head_.rank()) return head_[d];
    d -= head_.rank();
    return d < count_ ? middle_[d] : tail_[d - count_];
  }

  bool operator==(const TensorShape& other) const {
    if (rank() != other.rank()) return false;
    for (size_t d = 0; d < rank(); ++d) {
      if ((*this)[d] != other[d]) return false;
    }
    return true;
  }

  [[nodiscard]] std::string text() const {
    std::vector<std::string> sizes(rank());
    for (size_t d = 0; d < rank(); ++d) sizes[d] = format_as((*this)[d]);
    return fmt::format("[{}]", fmt::join(sizes, ", "));
  }

 private:
  Sizes head_, tail_;
  std::array<Size, 3> middle_;
  size_t count_ = 0;
};

[[noreturn]] inline void refuse_shape(std::string_view name, std::string_view expected,
                                      const TensorShape& got) {
  fail(SENNIT_INVALID_VALUE, "{}: expected shape {}, got {}", name, expected, got.text());
}

}  // namespace sennit
