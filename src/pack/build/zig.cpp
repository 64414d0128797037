#include "pack/build/zig.h"

#include <fmt/format.h>

#include "pack/build/process.h"
#include "pack/sha256.h"

namespace sennit::pack {
namespace {

constexpr fs::perms kRunnable = fs::perms::owner_exec | fs::perms::group_exec | fs::perms::others_exec;

// One that is already right is left alone, since another build may be running it.
void write_script(const fs::path& path, std::string_view first, const std::vector<std::string>& command) {
  const std::string text = fmt::format("#!/bin/sh\n{}exec{} \"$@\"\n", first, for_shell(command));
  if (!fs::exists(path) || read_file(path, kMiB) != text) write_atomically(path, text);
  if (!find_program(path)) fs::permissions(path, kRunnable, fs::perm_options::add);
}

}  // namespace

fs::path clang_inside(const fs::path& zig, const fs::path& cache) {
  const fs::path program = fs::absolute(zig);
  const fs::path folder = cache / fmt::format("zig-{:.16}", sha256(program.string()));
  make_folder(folder);
  const FolderLock lock(folder);
  write_script(folder / "lld", "shift 2  # -flavor gnu\n", {program, "ld.lld"});
  write_script(folder / "clang++", "",
               {program, "clang", "-resource-dir", program.parent_path() / "lib", "-B", folder});
  return folder / "clang++";
}

}  // namespace sennit::pack
