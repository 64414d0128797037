// An op, declared once in bindings/torch/ops. Its schemas, their unboxing, its fake kernel, its AOTInductor
// shims and its eager fast path all follow from this.
#pragma once

#include <deque>
#include <new>

#include "core/option.h"
#include "declaration/call.h"

namespace sennit::binding {

inline constexpr size_t kMostCallBytes = 1024;
inline constexpr size_t kMostFields = 48;
inline constexpr size_t kMostListEntries = SENNIT_FP8_MAX_PRODUCTS;

// What the C ABI takes without a copy.
enum class Form : uint8_t {
  kVectors,   // contiguous, and on a GPU aligned to 16 bytes
  kElements,  // contiguous
  kMatrix,    // any strides that flatten to one for rows and one for columns
  kStrided,   // any strides
  kRows,      // an FP8 operand whose rows are contiguous, and on a GPU aligned as TMA needs
  kColumns,   // the same of its columns
  kAsItIs,    // anything
};

enum class Role : uint8_t {
  kInput,
  kOption,    // Python passes all of these as one tuple, which may stop short
  kSelector,  // chooses what the functional form returns, so the `_out` form lacks it
  kOutput,    // returned by the functional form, and an argument of the `_out` form
};

// The type of a call's member. C takes an optional number by pointer.
enum class Kind : uint8_t {
  kTensor,
  kTensors,
  kFloatPointer,
  kIntPointer,
  kFlagPointer,
  kInt32,
  kInt64,
  kBool,
  kIntegers,
  kScalarType,
};

struct Field {
  std::string name;
  Role role;
  Kind kind;
  size_t offset;  // in the call
  size_t index;   // in the declaration
  Form form = Form::kVectors;
  bool is_optional = false;  // of a list of tensors: its entries are
  bool is_always_returned = false;
  bool is_only_in_out_form = false;
  bool is_symbolic = false;  // of a list of integers: they are sizes, which a compiler need not fix
  // Stored programs call by position, so an argument that a released op has gained goes after all else.
  int revision = 0;
  double fallback = 0;
  std::string replaced{};                  // of an output: the input whose memory it may have, exactly
  std::vector<std::string> entry_names{};  // of a list: "b[0]" and so on

  [[nodiscard]] bool may_be_left_out() const { return is_optional && !is_always_returned; }

  Field& optional() { return set(is_optional); }
  // An optional output that the functional form never leaves out.
  Field& always_returned() { return set(is_always_returned); }
  Field& since(int number) {
    revision = number;
    return *this;
  }
  Field& symbolic() { return set(is_symbolic); }
  Field& only_in_out_form() { return set(is_only_in_out_form); }

 private:
  Field& set(bool& property) {
    property = true;
    return *this;
  }
};

enum class Forms : uint8_t { kBoth, kFunctional, kOut };

struct Declaration {
  std::string name;  // AOTInductor drops the namespace from a shim's name, so it starts with "sennit_"
  Forms forms = Forms::kBoth;  // where there are both, the second is `name`_out
  bool is_for_training = false;
  // A package has no way to hold a communicator, and the fast path must not try a call that peers count.
  bool is_collective = false;
  bool takes_any_type = false;  // PyTorch's packed and quantised ones too, for an op that only moves bytes
  char first_alias = 'a';       // the `_out` form's first output is Tensor(a!)
  std::deque<Field> fields{};   // in the schemas' order
  std::optional<size_t> count_offset{};  // of the int64_t that takes the lists' one length

  alignas(std::max_align_t) std::array<std::byte, kMostCallBytes> prototype{};
  Call* (*copy)(const void* from, void* to) = nullptr;

  [[nodiscard]] bool has_shims() const { return !is_for_training && !is_collective; }
};

// Every op, in the order of declaration.
std::deque<Declaration>& declarations();

// Adds a declaration. Each field is named by its member of `call`, from which every call starts as a copy.
template <class Struct>
class Declare {
  static_assert(sizeof(Struct) <= kMostCallBytes && std::is_trivially_destructible_v<Struct>);

 public:
  explicit Declare(std::string name, Forms forms = Forms::kBoth)
      : declaration(declarations().emplace_back(std::move(name), forms)),
        call(*new (declaration.prototype.data()) Struct) {
    declaration.copy = [](const void* from, void* to) -> Call* {
      return new (to) Struct(*std::launder(static_cast<const Struct*>(from)));
    };
  }

  Field& input(std::string name, auto& member, Form form = Form::kVectors) {
    return add(std::move(name), Role::kInput, member, form);
  }
  Field& output(std::string name, auto& member, Form form = Form::kVectors) {
    return add(std::move(name), Role::kOutput, member, form);
  }
  Field& selector(std::string name, auto& member) { return add(std::move(name), Role::kSelector, member); }
  Field& option(const Option& row, auto& member) {
    Field& field = add(row.name, Role::kOption, member);
    field.revision = row.revision;
    if (field.kind == Kind::kIntPointer && row.is_from_0_to_1()) field.kind = Kind::kFlagPointer;
    field.fallback = row.fallback;
    return field;
  }
  void list_length(int64_t& member) { declaration.count_offset = offset_of(&member); }

  Declaration& declaration;
  Struct& call;

 private:
  static Kind kind_of(const DLTensor*& /*member*/) { return Kind::kTensor; }
  static Kind kind_of(const DLTensor* const*& /*member*/) { return Kind::kTensors; }
  static Kind kind_of(const float*& /*member*/) { return Kind::kFloatPointer; }
  static Kind kind_of(const int32_t*& /*member*/) { return Kind::kIntPointer; }
  static Kind kind_of(int32_t& /*member*/) { return Kind::kInt32; }
  static Kind kind_of(int64_t& /*member*/) { return Kind::kInt64; }
  static Kind kind_of(bool& /*member*/) { return Kind::kBool; }
  static Kind kind_of(Integers& /*member*/) { return Kind::kIntegers; }
  static Kind kind_of(ScalarType& /*member*/) { return Kind::kScalarType; }

  size_t offset_of(const auto* member) const {
    return reinterpret_cast<const std::byte*>(member) - declaration.prototype.data();
  }

  Field& add(std::string name, Role role, auto& member, Form form = Form::kVectors) {
    const Kind kind = kind_of(member);
    Field& field = declaration.fields.emplace_back(std::move(name), role, kind, offset_of(&member),
                                                   declaration.fields.size(), form);
    field.is_optional = kind == Kind::kIntegers || kind == Kind::kScalarType;
    for (size_t i = 0; kind == Kind::kTensors && i < kMostListEntries; ++i) {
      field.entry_names.push_back(fmt::format("{}[{}]", field.name, i));
    }
    return field;
  }
};

// Marks a function that declares ops. It runs as the library loads, before anything that reads them.
#define SENNIT_DECLARES [[gnu::constructor(1000)]]

}  // namespace sennit::binding
