#include "pack/build/compiler.h"

#include <fmt/ranges.h>

#include "core/status.h"
#include "pack/build/process.h"
#include "pack/build/zig.h"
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
  // Without ROCm's headers and libraries, and without a per-build id in the object. Its format is pinned to
  // one that the oldest ROCm that Sennit takes can load.
  return {compiler,
          "-std=c++20",
          "-O3",
          "--offload-arch=" + id.name(),
          "--offload-device-only",
          "--no-gpu-bundle-output",
          "-nogpuinc",
          "-nogpulib",
          "-fuse-cuid=none",
          "-mcode-object-version=6",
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

// What is against the compiler for this target. nvcc only plans, and Clang builds an empty object, since it
// may lack a linker that knows the target.
std::string objection(const Compiler& compiler, const TargetId& id) {
  if (compiler.version.empty()) return "it reports no version";
  const Release& oldest = id.target->oldest_compiler;
  if (compiler_release(compiler.version).value_or(oldest) < oldest)
    return fmt::format("it is too old for the sources, which need {} for {}", oldest.name(), id.name());
  Strings trial = target_command(compiler.path, id);
  trial.insert(trial.end(), {is_nvidia(id) ? "--dryrun" : "-o/dev/null", "/dev/null"});
  const Outcome outcome = run({trial});
  const std::string_view complaint = line_with(outcome.output, {"error: ", "fatal "});
  if (!complaint.empty() || outcome.succeeded) return std::string(complaint);
  return "it failed with " + quote(trim(outcome.output));
}

std::string remedy(const TargetId& id) {
  const Release& oldest = id.target->oldest_compiler;
  if (is_nvidia(id)) return fmt::format("name nvcc {} or later with --nvcc or CUDA_HOME", oldest.name());
  return fmt::format("name Clang {} or later, which has its lld, with --clang, or run `pip install ziglang`",
                     oldest.major);
}

}  // namespace

Compiler find_compiler(const TargetId& target, const CompilerPaths& paths, const fs::path& cache) {
  std::string objections;
  const auto try_at = [&](const fs::path& path) -> std::optional<Compiler> {
    const std::string banner = run({{path, "--version"}}).output;
    Compiler compiler{path, std::string(line_with(banner, {"release", "version"}))};
    const std::string said = objection(compiler, target);
    if (said.empty()) return compiler;
    objections += fmt::format("\n  {} ({}): {}", path.string(), compiler.version, said);
    return std::nullopt;
  };
  const std::vector<fs::path> places = places_to_look(target, paths);
  for (const fs::path& place : places) {
    const std::optional<fs::path> path = find_program(place);
    if (const std::optional<Compiler> compiler = path ? try_at(*path) : std::nullopt) return *compiler;
  }
  if (const fs::path& spare = is_nvidia(target) ? paths.spare_nvcc : paths.zig; !spare.empty()) {
    const fs::path path = is_nvidia(target) ? fs::absolute(spare) : clang_inside(spare, cache);
    if (const std::optional<Compiler> compiler = try_at(path)) return *compiler;
  }
  if (objections.empty()) {
    fail(SENNIT_PACK_ERROR, "{}: found no compiler at {}; {}", target.name(),
         fmt::join(Strings(places.begin(), places.end()), ", "), remedy(target));
  }
  fail(SENNIT_PACK_ERROR, "{}: the compiler does not know this target, or is too old; {}{}", target.name(),
       remedy(target), objections);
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
  // Asked for them itself, nvcc would preprocess the source a second time, for the host.
  if (is_nvidia(target)) return {"-Xcompiler", fmt::format("-MMD,-MF,{0}.d,-MT,{0}", object)};
  // Clang's driver drops those when it compiles for the device alone.
  return {"-Xclang", "-dependency-file", "-Xclang", object + ".d", "-Xclang", "-MT", "-Xclang", object};
}

std::string_view missing_feature_diagnostic(std::string_view log) {
  return line_with(log, {"requires target feature", "needs target feature"});
}

}  // namespace sennit::pack
