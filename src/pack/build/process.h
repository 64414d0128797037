// Running other programs. Only a build does: the launch path never comes here.
#pragma once

#include <optional>
#include <span>

#include "pack/files.h"

namespace sennit::pack {

struct Command {
  std::vector<std::string> arguments;
  bool show_output = false;  // on this process's stderr, in place of Outcome::output
  int inherit = -1;          // a descriptor that the program and its children keep open
};

struct Outcome {
  bool succeeded;
  std::string output;  // stdout and stderr
};

Outcome run(const Command& command);

// Each word after a space, quoted for /bin/sh.
std::string for_shell(std::span<const std::string> words);

// Looks a bare name up in PATH. The result is absolute.
std::optional<fs::path> find_program(const fs::path& name);

}  // namespace sennit::pack
