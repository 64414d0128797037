// The torch ops that follow from a declaration, and their text in a schema and in C.
#pragma once

#include "declaration/declaration.h"

namespace sennit::binding {

struct Signature {
  const Declaration* op;
  std::string name;
  bool is_functional;
  std::vector<const Field*> arguments;
  std::vector<const Field*> results;

  [[nodiscard]] int revision() const { return arguments.back()->revision; }
  // As it was in an earlier revision: the same arguments, cut short.
  [[nodiscard]] Signature at(int earlier) const;

  [[nodiscard]] std::string schema() const;

  // The symbol, less "aoti_torch_DEVICE_". Each revision has its own, since a stored package calls by
  // position.
  [[nodiscard]] std::string shim_name() const;

  struct Parameter {
    std::string type, name;
  };
  [[nodiscard]] std::vector<Parameter> shim_parameters() const;
  // AOTInductor calls a function with the op's name, so for a later revision this binds that name to the
  // shim.
  [[nodiscard]] std::string shim_prototype(std::string_view device) const;
};

inline std::string format_as(const Signature::Parameter& parameter) {
  return parameter.type + " " + parameter.name;
}

// The functional form first.
std::vector<Signature> signatures_of(const Declaration& op);

// Those of every op, by name.
const std::vector<Signature>& signatures();

}  // namespace sennit::binding
