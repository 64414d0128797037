#include "pack/build/cache.h"

#include <fmt/ranges.h>

#include "core/status.h"
#include "pack/build/process.h"
#include "pack/object/code_object.h"
#include "pack/runtime/layout.h"
#include "pack/runtime/manifest.h"
#include "pack/sha256.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

using Hashes = std::map<std::string, std::string>;

constexpr std::string_view kNinjaFile = "sennit.ninja";

// An object takes its name only once it is whole, and its log stays for the check on diagnostics.
constexpr std::string_view kRule = R"(rule compile
  command = rm -f $out && $compile -o $out.part > $out.log 2>&1 $
      && mv $out.part $out && cat $out.log
  depfile = $out.d
  deps = gcc
)";

fs::path beside(const fs::path& object, std::string_view suffix) {
  return object.string() + std::string(suffix);
}

fs::path default_folder() {
  if (const fs::path folder = environment("XDG_CACHE_HOME"); !folder.empty()) return folder / "sennit";
  if (const fs::path home = environment("HOME"); !home.empty()) return home / ".cache/sennit";
  fail(SENNIT_INVALID_VALUE, "cache: required where neither XDG_CACHE_HOME nor HOME is set");
}

std::string for_ninja(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '\n' || c == '|') fail(SENNIT_INVALID_VALUE, "Ninja cannot take the path {}", quote(text));
    if (c == '$' || c == ' ' || c == ':') escaped += '$';
    escaped += c;
  }
  return escaped;
}

// Taken before anything is compiled: a file that changes meanwhile then leaves its objects stale.
Hashes hash_sources(const fs::path& sources) {
  Hashes hashes;
  for (const fs::path& path : list_files_below(sources)) {
    if (fs::is_regular_file(path)) hashes[path] = sha256(read_file(path, kMostSourceBytes));
  }
  return hashes;
}

// Those of `sources` that Ninja has recorded for an object. The toolkit's headers go with its version.
Hashes inputs_of(const fs::path& object, Command ninja, const Hashes& sources) {
  ninja.arguments.insert(ninja.arguments.end(), {"-t", "deps", object.filename()});
  const std::string listing = run(ninja).output;
  Hashes inputs;
  for (const std::string_view line : split(listing, '\n')) {
    if (const auto found = sources.find(std::string(trim(line))); found != sources.end())
      inputs.insert(*found);
  }
  return inputs;
}

class Entry {
 public:
  Entry(Compilation& compilation, const fs::path& sources, const fs::path& folder)
      : compilation_(compilation),
        source_(sources / compilation.job->source),
        command_(
            for_shell(compile_command(compilation.compiler, compilation.target, sources, *compilation.job))) {
    const Target& target = *compilation.target.target;
    const std::string key =
        sha256(compilation.target.name() + "\n" + compilation.compiler.version + "\n" + command_);
    object_ = folder / fmt::format("{}-{}-{:.24}{}", target.name, source_.stem().string(), key,
                                   object_extension(target.elf.vendor));
    if (!fs::exists(source_)) fail(SENNIT_PACK_ERROR, "{}: there is no such kernel source", source_.string());
    // Ninja goes by times, and would miss an edit that kept them, or a damaged object.
    if (why_stale(object_).empty()) {
      built_at_ = fs::last_write_time(object_);
    } else {
      discard();
    }
  }

  [[nodiscard]] std::string ninja_edge() const {
    const std::string object = object_.filename().string();
    const std::string command = command_ + for_shell(dependency_flags(compilation_.target, object));
    return fmt::format("build {}: compile {}\n  compile = {}\n  description = {}\n", for_ninja(object),
                       for_ninja(source_.string()), for_ninja(command), for_ninja(title()));
  }

  // After Ninja. Returns why the job failed, or nothing.
  std::string collect(const Command& ninja, const Hashes& sources) {
    constexpr size_t kLogShown = 1500;
    const fs::path log_path = beside(object_, ".log");
    const std::string log = fs::exists(log_path) ? read_file(log_path, kMostSourceBytes) : "";
    const std::string_view diagnostic = missing_feature_diagnostic(log);
    if (!fs::exists(object_) || !diagnostic.empty()) {
      const std::string_view shown = diagnostic.empty() ? trim(log).substr(0, kLogShown) : diagnostic;
      discard();
      return fmt::format("\n{}:\n{}", title(), shown.empty() ? "it did not finish" : shown);
    }
    compilation_.bytes = read_file(object_, kMostObjectBytes);
    compilation_.was_cached = built_at_ == fs::last_write_time(object_);
    if (compilation_.was_cached) return {};
    Receipt receipt{compilation_.target, compilation_.compiler.version, sha256(compilation_.bytes),
                    inputs_of(object_, ninja, sources)};
    if (!receipt.inputs.contains(source_))
      return fmt::format("\n{}:\nthe compiler did not list its headers", title());
    write_atomically(beside(object_, kReceiptSuffix), to_text(receipt));
    return {};
  }

 private:
  [[nodiscard]] std::string title() const {
    const Job& job = *compilation_.job;
    return std::string(
        trim(fmt::format("{} {} {}", compilation_.target.name(), job.source, fmt::join(job.defines, " "))));
  }

  void discard() const {
    for (const std::string_view suffix :
         std::array<std::string_view, 5>{kReceiptSuffix, "", kPartial, ".log", ".d"}) {
      fs::remove(beside(object_, suffix));
    }
  }

  Compilation& compilation_;
  fs::path source_;
  std::string command_;
  fs::path object_;
  std::optional<fs::file_time_type> built_at_;
};

}  // namespace

fs::path cache_folder(const CacheOptions& options) {
  return fs::absolute(options.folder.empty() ? default_folder() : options.folder);
}

void compile_all(std::span<Compilation> compilations, const fs::path& sources, const CacheOptions& options) {
  const std::optional<fs::path> ninja = find_program(options.ninja.empty() ? "ninja" : options.ninja);
  if (!ninja) fail(SENNIT_PACK_ERROR, "found no Ninja; run `pip install ninja`");
  const fs::path folder = cache_folder(options);
  make_folder(folder);
  const FolderLock lock(folder);

  const Hashes hashes = hash_sources(sources);
  std::vector<Entry> entries;
  std::string script(kRule);
  for (Compilation& compilation : compilations)
    script += entries.emplace_back(compilation, sources, folder).ninja_edge();
  write_atomically(folder / kNinjaFile, script);

  const Command in_cache{{*ninja, "-C", folder, "-f", std::string(kNinjaFile)}};
  // Ninja and its compilers hold the lock too, in case this process is killed and they live on.
  Command command{in_cache.arguments, options.show_progress, lock.descriptor()};
  command.arguments.emplace_back("-k0");
  if (options.parallel > 0) command.arguments.push_back(fmt::format("-j{}", options.parallel));
  const Outcome outcome = run(command);

  std::string failures;
  for (Entry& entry : entries) failures += entry.collect(in_cache, hashes);
  if (!failures.empty())
    fail(SENNIT_PACK_ERROR, "kernels failed to compile, and nothing was published:{}", failures);
  if (!outcome.succeeded)
    fail(SENNIT_PACK_ERROR, "Ninja failed, and nothing was published\n{}", outcome.output);
}

bool is_cache(const fs::path& folder) { return fs::exists(folder / kNinjaFile); }

std::string why_stale(const fs::path& object) {
  const fs::path path = beside(object, kReceiptSuffix);
  if (!fs::exists(path)) return "it has no receipt, so its build did not finish";
  try {
    const Receipt receipt = parse_receipt(read_file(path, kMostManifestBytes), path.string());
    if (sha256(read_file(object, kMostObjectBytes)) != receipt.sha256)
      return "it has changed since it was built";
    for (const auto& [input, hash] : receipt.inputs) {
      if (sha256(read_file(input, kMostSourceBytes)) != hash)
        return input + " has changed since it was built";
    }
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace sennit::pack
