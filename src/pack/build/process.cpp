#include "pack/build/process.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "core/status.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

[[noreturn]] void cannot_run(const Command& command, int error) {
  fail(SENNIT_PACK_ERROR, "cannot run {}: {}", command.arguments.front(),
       std::generic_category().message(error));
}

pid_t spawn(const Command& command, int output) {
  std::vector<char*> argv;
  argv.reserve(command.arguments.size() + 1);
  for (const std::string& argument : command.arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  constexpr int kInheritedAs = 9;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  if (command.inherit >= 0) posix_spawn_file_actions_adddup2(&actions, command.inherit, kInheritedAs);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv.front(), &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) cannot_run(command, error);
  return child;
}

std::string drain(int descriptor) {
  std::string text;
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = ::read(descriptor, buffer.data(), buffer.size())) != 0;) {
    if (count < 0 && errno != EINTR) break;
    if (count > 0 && text.size() < kMiB) text.append(buffer.data(), static_cast<size_t>(count));
  }
  return text;
}

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

}  // namespace

Outcome run(const Command& command) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) cannot_run(command, errno);
  const FileDescriptor reader(ends[0]);
  const pid_t child = [&] {
    const FileDescriptor writer(ends[1]);
    return spawn(command, command.show_output ? STDERR_FILENO : writer.get());
  }();
  std::string output = drain(reader.get());
  int status = 0;
  while (::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) cannot_run(command, errno);
  }
  return {WIFEXITED(status) && WEXITSTATUS(status) == 0, std::move(output)};
}

std::string for_shell(std::span<const std::string> words) {
  std::string line;
  for (const std::string& word : words) line += fmt::format(" '{}'", fmt::join(split(word, '\''), "'\\''"));
  return line;
}

std::optional<fs::path> find_program(const fs::path& name) {
  if (name.has_parent_path()) return is_program(name) ? std::optional(fs::absolute(name)) : std::nullopt;
  const std::string path = environment("PATH");
  for (const std::string_view folder : split(path, ':')) {
    if (!folder.empty() && is_program(folder / name)) return fs::absolute(folder / name);
  }
  return std::nullopt;
}

}  // namespace sennit::pack
