#include "declaration/signature.h"

#include <algorithm>

namespace sennit::binding {
namespace {

struct Spelling {
  const char* schema;
  const char* c;  // of one element, as AOTInductor passes it
};

Spelling spelling_of(Kind kind) {
  using enum Kind;
  if (kind == kTensor || kind == kTensors) return {"Tensor", "AtenTensorHandle"};
  if (kind == kFloatPointer) return {"float", "double"};
  if (kind == kFlagPointer || kind == kBool) return {"bool", "int32_t"};
  if (kind == kScalarType) return {"ScalarType", "int32_t"};
  return {"int", "int64_t"};
}

bool is_list(const Field& field) { return field.kind == Kind::kTensors || field.kind == Kind::kIntegers; }

std::string default_text(const Field& option) {
  if (option.is_optional) return "None";
  if (option.kind == Kind::kFlagPointer) return option.fallback != 0 ? "True" : "False";
  return option.kind == Kind::kFloatPointer ? fmt::format("{:#}", option.fallback)
                                            : fmt::format("{:.0f}", option.fallback);
}

std::string argument_text(const Field& field, char& alias) {
  std::string text = field.is_symbolic ? "SymInt" : spelling_of(field.kind).schema;
  if (field.role == Role::kOutput) text += fmt::format("({}!)", alias++);
  if (field.kind == Kind::kIntegers) text += "[]";
  if (field.is_optional) text += "?";
  if (field.kind == Kind::kTensors) text += "[]";
  text += " " + field.name;
  return field.revision > 0 ? text + "=" + default_text(field) : text;
}

// An optional value is a pointer to it, and a list a pointer to its first element.
std::string c_type(const Field& field) {
  const std::string element = spelling_of(field.kind).c;
  if (field.is_optional && is_list(field)) return fmt::format("const {}* const*", element);
  return field.is_optional || is_list(field) ? fmt::format("const {}*", element) : element;
}

Signature signature_of(const Declaration& op, std::string name, bool is_functional) {
  Signature made{&op, std::move(name), is_functional, {}, {}};
  for (const Field& field : op.fields) {
    if (is_functional ? field.is_only_in_out_form : field.role == Role::kSelector) continue;
    (is_functional && field.role == Role::kOutput ? made.results : made.arguments).push_back(&field);
  }
  std::ranges::stable_sort(made.arguments, {}, &Field::revision);
  return made;
}

}  // namespace

std::deque<Declaration>& declarations() {
  static auto* const all = new std::deque<Declaration>;  // never destroyed: a thread may call during exit
  return *all;
}

Signature Signature::at(int earlier) const {
  Signature cut = *this;
  std::erase_if(cut.arguments, [=](const Field* field) { return field->revision > earlier; });
  return cut;
}

std::string Signature::schema() const {
  std::vector<std::string> taken, returned;  // NOLINT(*isolate*)
  taken.reserve(arguments.size());
  returned.reserve(results.size());
  char alias = op->first_alias;
  for (const Field* field : arguments) taken.push_back(argument_text(*field, alias));
  for (const Field* field : results) {
    returned.emplace_back(field->may_be_left_out() ? "Tensor?" : "Tensor");
  }
  return fmt::format("{}({}) -> ({})", name, fmt::join(taken, ", "), fmt::join(returned, ", "));
}

std::string Signature::shim_name() const {
  return revision() == 0 ? name : fmt::format("{}_r{}", name, revision());
}

std::vector<Signature::Parameter> Signature::shim_parameters() const {
  std::vector<Parameter> parameters;
  for (const Field* field : arguments) {
    parameters.push_back({c_type(*field), field->name});
    if (is_list(*field)) parameters.push_back({"int64_t", field->name + "_count"});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    parameters.push_back({"AtenTensorHandle*", results.size() == 1 ? "result" : fmt::format("result{}", i)});
  }
  if (results.empty()) parameters.push_back({"void*", "unused"});
  return parameters;
}

std::string Signature::shim_prototype(std::string_view device) const {
  std::string prototype =
      fmt::format("int32_t aoti_torch_{}_{}({})", device, name, fmt::join(shim_parameters(), ", "));
  if (revision() == 0) return prototype;
  return fmt::format(R"({} __asm__("aoti_torch_{}_{}"))", prototype, device, shim_name());
}

std::vector<Signature> signatures_of(const Declaration& op) {
  if (op.fields.size() > kMostFields) fail(SENNIT_INTERNAL_ERROR, "{}: has too many fields", op.name);
  if (op.forms != Forms::kBoth) return {signature_of(op, op.name, op.forms == Forms::kFunctional)};
  return {signature_of(op, op.name, true), signature_of(op, op.name + "_out", false)};
}

const std::vector<Signature>& signatures() {
  static const auto* const all = [] {
    auto* made = new std::vector<Signature>;
    for (const Declaration& op : declarations())
      std::ranges::move(signatures_of(op), std::back_inserter(*made));
    std::ranges::sort(*made, {}, &Signature::name);
    return made;
  }();
  return *all;
}

}  // namespace sennit::binding
