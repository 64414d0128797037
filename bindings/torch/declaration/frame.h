// Fills a call from its arguments, wherever they come from: the dispatcher, a shim or Python.
#pragma once

#include <algorithm>
#include <utility>

#include "declaration/declaration.h"

namespace sennit::binding {

using TensorList = std::vector<const DLTensor*>;

// A call, and the numbers and lists that it points to.
class Frame {
 public:
  explicit Frame(const Declaration& op)
      : op_(op), call_(*op.copy(op.prototype.data(), bytes_.data())) {}  // NOLINT
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() = default;

  Call& call() { return call_; }

  // Sets `field` to the source's next value. A Source has tensor(field) and tensors(field), whose views it
  // keeps, and value<T>(field), which is empty for None.
  template <class Source>
  void take(const Field& field, Source& source) {
    switch (field.kind) {
      case Kind::kTensor:
        member<const DLTensor*>(field) = source.tensor(field);
        break;
      case Kind::kTensors:
        set_list(field, source.tensors(field));
        break;
      case Kind::kFloatPointer:
        if (const auto value = source.template value<double>(field))
          point_to(field, static_cast<float>(*value));
        break;
      case Kind::kIntPointer:
        if (const auto value = source.template value<int64_t>(field)) point_to(field, narrow(field, *value));
        break;
      case Kind::kFlagPointer:
        if (const auto value = source.template value<bool>(field)) point_to(field, int32_t{*value});
        break;
      case Kind::kInt32:
        if (const auto value = source.template value<int64_t>(field))
          member<int32_t>(field) = narrow(field, *value);
        break;
      case Kind::kInt64:
        if (const auto value = source.template value<int64_t>(field)) member<int64_t>(field) = *value;
        break;
      case Kind::kBool:
        if (const auto value = source.template value<bool>(field)) member<bool>(field) = *value;
        break;
      case Kind::kIntegers:
        if (auto values = source.template value<std::vector<int64_t>>(field)) {
          member<Integers>(field) = integers_.emplace_back(std::move(*values));
        }
        break;
      case Kind::kScalarType:
        member<ScalarType>(field) = source.template value<DLDataType>(field);
        break;
    }
  }

  // Which of `fields` has this member of the call.
  [[nodiscard]] size_t place_of(const DLTensor* const* member, std::span<const Field* const> fields) const {
    const auto offset = static_cast<size_t>(reinterpret_cast<const std::byte*>(member) - bytes_.data());
    const auto found = std::ranges::find(fields, offset, &Field::offset);
    if (found == fields.end()) fail(SENNIT_INTERNAL_ERROR, "{}: makes an output that it lacks", op_.name);
    return found - fields.begin();
  }

  // A source calls this before it takes a list's entries, to learn that each has a name.
  static void check_length(const Field& list, int64_t length) {
    if (length >= 0 && std::cmp_less_equal(length, kMostListEntries)) return;
    fail(SENNIT_INVALID_VALUE, "{}: expected at most {} entries, got {}", list.name, kMostListEntries,
         length);
  }

 private:
  template <class T>
  T& member(size_t offset) {
    return *std::launder(reinterpret_cast<T*>(bytes_.data() + offset));
  }
  template <class T>
  T& member(const Field& field) {
    return member<T>(field.offset);
  }

  static int32_t narrow(const Field& field, int64_t value) {
    if (std::in_range<int32_t>(value)) return static_cast<int32_t>(value);
    fail(SENNIT_INVALID_VALUE, "{}: expected a 32-bit integer, got {}", field.name, value);
  }

  void point_to(const Field& field, float value) {
    member<const float*>(field) = &(numbers_[field.index].real = value);
  }
  void point_to(const Field& field, int32_t value) {
    member<const int32_t*>(field) = &(numbers_[field.index].whole = value);
  }

  void set_list(const Field& field, TensorList list) {
    if (lists_.empty()) {
      first_list_ = &field;
      member<int64_t>(op_.count_offset.value()) = std::ssize(list);
    } else if (list.size() != lists_.front().size()) {
      fail(SENNIT_INVALID_VALUE, "{}: expected {} entries, as {} has, got {}", field.name,
           lists_.front().size(), first_list_->name, list.size());
    }
    member<const DLTensor* const*>(field) = lists_.emplace_back(std::move(list)).data();
  }

  union Number {
    float real;
    int32_t whole;
  };

  alignas(std::max_align_t) std::array<std::byte, kMostCallBytes> bytes_;
  std::array<Number, kMostFields> numbers_;
  std::vector<std::vector<int64_t>> integers_;
  std::vector<TensorList> lists_;
  const Field* first_list_ = nullptr;
  const Declaration& op_;
  Call& call_;
};

}  // namespace sennit::binding
