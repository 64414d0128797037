#include "python/tracing.h"

#include <forward_list>

#include "declaration/frame.h"
#include "declaration/layout.h"

namespace sennit::binding::python {
namespace {

// torch.SymInt, through Python's operators.
class PythonSymbols final : public Symbols {
 public:
  Size size_of(Ref value) {
    if (PyLong_Check(value.get())) return to_integer(value.get());
    held_.push_back(std::move(value));
    return {-std::ssize(held_), this};
  }

  [[nodiscard]] Ref object_of(Size size) const {
    return size.is_known() ? Ref(PyLong_FromLongLong(size.value()))
                           : Ref::to(held_.at(-size.value() - 1).get());
  }

  Size apply(Operation operation, Size a, Size b) override {
    const Ref left = object_of(a);
    const Ref right = object_of(b);
    if (operation == Operation::kEqual) {
      return is_true(Ref(PyObject_RichCompare(left.get(), right.get(), Py_EQ)).get()) ? 1 : 0;
    }
    if (operation == Operation::kMax) {  // a comparison would have the compiler assume its outcome
      const Ref torch(PyImport_ImportModule("torch"));
      return size_of(Ref(PyObject_CallMethod(torch.get(), "sym_max", "OO", left.get(), right.get())));
    }
    const std::array operators{PyNumber_Add, PyNumber_Multiply, PyNumber_FloorDivide, PyNumber_Remainder};
    return size_of(Ref(operators.at(static_cast<size_t>(operation))(left.get(), right.get())));
  }

  std::string text(Size symbol) override { return to_text(object_of(symbol).get()); }

 private:
  std::vector<Ref> held_;
};

class TracedCall final : Outputs {
 public:
  TracedCall(const Declaration& op, PyObject* types) : op_(op), frame_(op), types_(items(types)) {}

  Ref describe(PyObject* arguments) {
    for (const Field& field : op_.fields) {
      if (field.role == Role::kOutput) outputs_.push_back(&field);
      current_ = PyDict_GetItemString(arguments, field.name.c_str());
      if (current_ != nullptr && current_ != Py_None && field.role != Role::kOutput)
        frame_.take(field, *this);
    }
    frame_.call().make_outputs(*this);
    return std::move(described_);
  }

  // A Source for the frame.
  const DLTensor* tensor(const Field& /*field*/) { return view_of(current_); }

  TensorList tensors(const Field& field) {
    TensorList list;
    for (const Ref& entry : items(current_)) list.push_back(view_of(entry.get()));
    Frame::check_length(field, std::ssize(list));
    return list;
  }

  template <class T>
  std::optional<T> value(const Field& field) {
    if constexpr (std::is_same_v<T, DLDataType>) {
      return code_of(Ref::to(current_));
    } else if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
      T numbers;
      for (Ref& item : items(current_))
        numbers.push_back(field.is_symbolic ? code_of_size(field, std::move(item)) : to_integer(item.get()));
      return numbers;
    } else if constexpr (std::is_same_v<T, double>) {
      return std::nullopt;  // no shape depends on one, and asking would fix a symbol's value
    } else {
      return static_cast<T>(to_integer(current_));
    }
  }

 private:
  // The types that declarations name. Any other is only passed on, under a code that DLPack does not have.
  static constexpr std::array kNamed{kFloat32, kBFloat16, kE8m0, kE4m3, kInt32};
  static constexpr size_t kOtherTypes = 128;

  // A negative number would pass for a symbol.
  int64_t code_of_size(const Field& field, Ref item) {
    const Size size = symbols_.size_of(std::move(item));
    if (size.is_known_outside(0, INT64_MAX))
      fail(SENNIT_INVALID_VALUE, "{}: expected each from 0 on, got {}", field.name, size);
    return size.value();
  }

  DLDataType code_of(Ref type) {
    const size_t index = std::ranges::find(types_, type.get(), &Ref::get) - types_.begin();
    if (index == types_.size()) types_.push_back(std::move(type));
    return index < kNamed.size() ? kNamed.at(index)
                                 : DLDataType{static_cast<uint8_t>(kOtherTypes + index), 0, 1};
  }

  [[nodiscard]] const Ref& type_of(DLDataType type) const {
    if (type.code >= kOtherTypes) return types_.at(type.code - kOtherTypes);
    const auto* found =
        std::ranges::find_if(kNamed, [type](DLDataType named) { return same_type(named, type); });
    if (found == kNamed.end())
      fail(SENNIT_INTERNAL_ERROR, "{}: makes a type that tracing does not name", op_.name);
    return types_.at(found - kNamed.begin());
  }

  const DLTensor* view_of(PyObject* tensor) {
    if (tensor == Py_None) return nullptr;
    auto& [view, codes] = views_.emplace_front();
    for (Ref& size : items(Ref(PyObject_GetAttrString(tensor, "shape")).get())) {
      codes.push_back(symbols_.size_of(std::move(size)).value());
    }
    view.ndim = static_cast<int32_t>(codes.size());
    view.shape = codes.data();
    view.dtype = code_of(Ref(PyObject_GetAttrString(tensor, "dtype")));
    return &view;
  }

  Symbols* symbols() override { return &symbols_; }
  DLDataType e4m3() override { return kE4m3; }

  void make(const DLTensor*& member, const Output& output) override {
    const auto to_tuple = [this](const std::vector<Size>& sizes) {
      return tuple(sizes, [this](Size size) { return symbols_.object_of(size); });
    };
    std::vector<Size> sizes(output.shape.rank());
    for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = output.shape[d];
    std::vector<Size> strides(sizes.size());
    if (output.column_padding > 0) each_stride(output, [&](size_t d, Size stride) { strides[d] = stride; });
    const Ref layout =
        tuple_of(to_tuple(sizes), output.column_padding > 0 ? to_tuple(strides) : Ref::to(Py_None),
                 type_of(output.type));
    const Field& field = *outputs_[frame_.place_of(&member, outputs_)];
    if (PyDict_SetItemString(described_.get(), field.name.c_str(), layout.get()) != 0) throw Raised{};
  }

  const Declaration& op_;
  Frame frame_;
  std::vector<Ref> types_;
  PythonSymbols symbols_;
  std::vector<const Field*> outputs_;
  std::forward_list<std::pair<DLTensor, std::vector<int64_t>>> views_;
  PyObject* current_ = nullptr;
  Ref described_{PyDict_New()};
};

}  // namespace

Ref describe_outputs(const Declaration& op, PyObject* arguments, PyObject* types) {
  if (!PyDict_Check(arguments)) fail(SENNIT_INVALID_TYPE, "arguments: expected a dict");
  return TracedCall(op, types).describe(arguments);
}

}  // namespace sennit::binding::python
