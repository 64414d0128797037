#include "pack/compiler.h"

#include <fmt/ranges.h>

#include "core/status.h"
#include "pack/process.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

using Strings = std::vector<std::string>;

bool is_nvidia(const TargetId& id) { return id.target->elf.vendor == Vendor::kNvidia; }

std::vector<fs::path> places_to_look(const TargetId& id, const CompilerPaths& paths) {
  const fs::path& given = is_nvidia(id) ? paths.nvcc : paths.clang;
  if (!given.empty()) return {given};
  const fs::path home = environment(is_nvidia(id) ? "CUDA_HOME" : "ROCM_PATH");
  std::vector<fs::path> places;
  if (!home.empty()) places.push_back(home / (is_nvidia(id) ? "bin/nvcc" : "llvm/bin/clang++"));
  if (is_nvidia(id)) {
    places.insert(places.end(), {"nvcc", "/usr/local/cuda/bin/nvcc"});
  } else {
    places.insert(places.end(), {"amdclang++", "clang++-24", "clang++-23", "clang++-22", "clang++"});
    if (!paths.spare_clang.empty()) places.push_back(paths.spare_clang);
  }
  return places;
}

Strings target_command(const fs::path& compiler, const TargetId& id) {
  if (is_nvidia(id)) {
    const std::string_view number = id.target->name.substr(std::string_view("sm_").size());
    return {compiler, "-std=c++20", "-O3",
            "-cubin", "-gencode",   fmt::format("arch=compute_{0},code=sm_{0}", number),
            "-x",     "cu"};
  }
  // Without ROCm's headers and libraries, and without a per-build id in the object.
  return {compiler,
          "-std=c++20",
          "-O3",
          "--offload-arch=" + id.name(),
          "--offload-device-only",
          "--no-gpu-bundle-output",
          "-nogpuinc",
          "-nogpulib",
          "-fuse-cuid=none",
          "-x",
          "hip"};
}

std::string_view line_with(std::string_view text, std::initializer_list<std::string_view> phrases) {
  for (const std::string_view line : split(text, '\n')) {
    for (const std::string_view phrase : phrases) {
      if (line.find(phrase) != std::string_view::npos) return trim(line);
    }
  }
  return {};
}

// What the compiler says against the target. nvcc only plans, and Clang builds an empty object, since it
// may lack a linker that knows the target.
std::string objection(const fs::path& compiler, const TargetId& id) {
  Strings trial = target_command(compiler, id);
  trial.insert(trial.end(), {is_nvidia(id) ? "--dryrun" : "-o/dev/null", "/dev/null"});
  const Outcome outcome = run({trial});
  const std::string_view complaint = line_with(outcome.output, {"error: ", "fatal "});
  if (!complaint.empty() || outcome.succeeded) return std::string(complaint);
  return "it failed with " + quote(trim(outcome.output));
}

}  // namespace

Compiler find_compiler(const TargetId& target, const CompilerPaths& paths) {
  const std::vector<fs::path> places = places_to_look(target, paths);
  std::string objections;
  for (const fs::path& place : places) {
    const std::optional<fs::path> path = find_program(place);
    if (!path) continue;
    const std::string banner = run({{*path, "--version"}}).output;
    const std::string_view version = line_with(banner, {"release", "version"});
    const std::string said = version.empty() ? "it reports no version" : objection(*path, target);
    if (said.empty()) return {*path, std::string(version)};
    objections += fmt::format("\n  {} ({}): {}", path->string(), version, said);
  }
  const char* option = is_nvidia(target) ? "--nvcc" : "--clang";
  const char* need = is_nvidia(target) ? "" : " (AMD targets need Clang 22 or later, and its lld)";
  if (objections.empty()) {
    fail(SENNIT_PACK_ERROR, "{}: found no compiler at {}; name one with {}{}", target.name(),
         fmt::join(Strings(places.begin(), places.end()), ", "), option, need);
  }
  fail(SENNIT_PACK_ERROR, "{}: the compiler does not know this target; name a newer one with {}{}{}",
       target.name(), option, need, objections);
}

Strings compile_command(const Compiler& compiler, const TargetId& target, const fs::path& sources,
                        const Job& job) {
  // nvcc splits -I at commas, and passes its paths through a shell.
  constexpr std::string_view kMangled = R"($`"'\,)";
  if (is_nvidia(target) && sources.string().find_first_of(kMangled) != std::string::npos)
    fail(SENNIT_INVALID_VALUE, "sources: nvcc cannot take a path with any of {} in it, got {}", kMangled,
         sources.string());
  Strings command = target_command(compiler.path, target);
  // nvcc hashes the source's absolute path into private symbols, so that bytes would differ by checkout.
  if (is_nvidia(target)) command.insert(command.end(), {"-Xcicc", "--orig_src_path_name=" + job.source});
  for (const std::string& define : job.defines) command.push_back("-D" + define);
  command.insert(command.end(), {"-I", sources, sources / job.source});
  return command;
}

Strings dependency_flags(const TargetId& target, const std::string& object) {
  if (is_nvidia(target)) return {"-MMD", "-MF", object + ".d", "-MT", object};
  // Clang's driver drops those when it compiles for the device alone.
  return {"-Xclang", "-dependency-file", "-Xclang", object + ".d", "-Xclang", "-MT", "-Xclang", object};
}

std::string_view missing_feature_diagnostic(std::string_view log) {
  return line_with(log, {"requires target feature", "needs target feature"});
}

}  // namespace sennit::pack
