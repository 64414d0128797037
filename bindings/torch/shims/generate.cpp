// Run by the build: writes the shims' declarations and definitions, for every revision of every op.
#include <fstream>

#include "declaration/signature.h"

namespace sennit::binding {
namespace {

void write_shim(size_t index, const Signature& shim, std::ostream& header, std::ostream& source) {
  const std::vector<Signature::Parameter> parameters = shim.shim_parameters();
  const std::string list = fmt::to_string(fmt::join(parameters, ", "));
  std::string words;
  for (const Signature::Parameter& parameter : parameters) words += parameter.name + ", ";
  for (const char* device : {"cpu", "cuda"}) {  // one body serves both, since the tensors pick the back end
    const std::string prototype = fmt::format("int32_t aoti_torch_{}_{}({})", device, shim.shim_name(), list);
    header << fmt::format("SENNIT_API {};\n", prototype);
    source << fmt::format("\n{} {{\n  return sennit::binding::call_from_shim({}, {}, {{{}}});\n}}\n",
                          prototype, index, shim.revision(), words);
  }
}

void write_shims(std::ostream& header, std::ostream& source) {
  header << "/* Written by the build from the ops' declarations. Include <sennit/aoti.h>. */\n";
  source << "// Written by the build from the ops' declarations.\n#include \"shims/shim.h\"\n";
  for (size_t index = 0; index < signatures().size(); ++index) {
    const Signature& signature = signatures()[index];
    for (int revision = 0; signature.op->has_shims() && revision <= signature.revision(); ++revision) {
      const Signature shim = signature.at(revision);
      if (shim.revision() == revision) write_shim(index, shim, header, source);
    }
  }
}

}  // namespace
}  // namespace sennit::binding

int main(int count, char** paths) {  // NOLINT(bugprone-exception-escape)
  if (count != 3) return 2;
  std::ofstream header(paths[1]);
  std::ofstream source(paths[2]);
  sennit::binding::write_shims(header, source);
  return header.flush() && source.flush() ? 0 : 1;
}
