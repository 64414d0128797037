#include "pack/build/build.h"

#include <fmt/ranges.h>

#include <cstdlib>

#include "core/status.h"
#include "pack/build/audit.h"
#include "pack/runtime/layout.h"
#include "pack/sha256.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

using Objects = std::map<std::string, std::string>;  // the bytes of each file that a manifest names

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = fs::temp_directory_path() / "sennit-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) fail(SENNIT_PACK_ERROR, "{}: cannot make this folder", name);
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

// Publishing replaces the manifest and removes old objects, so it must be sure whose they are.
void check_destination(const fs::path& out) {
  if (!fs::exists(out)) return;
  const auto refuse = [&](const fs::path& path) {
    fail(SENNIT_INVALID_VALUE,
         "out: expected a pack, a folder of tables or a new folder, but {} is no part of a pack",
         path.string());
  };
  if (!fs::is_directory(out)) refuse(out);
  const FolderLock lock(out);
  for (const fs::path& path : list_folder(out)) {
    const fs::path name = path.extension() == kPartial ? path.stem() : path.filename();
    const bool is_ours =
        name == kObjectsFolder || (name == kManifestName && fs::exists(out / kObjectsFolder));
    if (!is_ours && !may_lie_in_pack(out / name)) refuse(path);
  }
  for (const fs::path& path : list_folder(out / kObjectsFolder)) {
    const std::string name = path.filename();
    const bool named_by_us = std::ranges::any_of(all_targets(), [&](const Target& target) {
      return name.starts_with(std::string(target.name) + "-");
    });
    if (!named_by_us || !has_object_extension(path.extension() == kPartial ? path.stem() : path))
      refuse(path);
  }
}

void check_sources(const Catalog& catalog, const fs::path& sources) {
  for (const OpSpec& op : catalog) {
    if (source_layout(op, sources) == library_layout(op)) continue;
    fail(SENNIT_PACK_ERROR,
         "{}: one of {} differs from what this library was compiled with; build the library again",
         sources.string(), fmt::join(op.layout_headers, ", "));
  }
}

// An object is named after its contents, so a new pack never overwrites what an old manifest names.
PackedObject describe(const Compilation& compilation) {
  const Job& job = *compilation.job;
  const Target& target = *compilation.target.target;
  PackedObject object{{}, sha256(compilation.bytes), job.source, job.defines, {}};
  object.file =
      fmt::format("{}/{}-{}-{:.16}{}", kObjectsFolder, target.name, fs::path(job.source).stem().string(),
                  object.sha256, object_extension(target.elf.vendor));
  for (const PlannedKernel& kernel : job.kernels)
    object.kernels[kernel.spec->entry_point()] = parse_features(kernel.spec->features) & target.features;
  return object;
}

// The manifest goes last. Until then readers find the old pack, whole, or none.
void write_pack(const fs::path& folder, const Manifest& manifest, const Objects& objects) {
  const auto update = [](const fs::path& path, const std::string& bytes) {
    const bool same_size = fs::exists(path) && fs::file_size(path) == bytes.size();
    if (!same_size || read_file(path, kMostObjectBytes) != bytes) write_atomically(path, bytes);
  };
  make_folder(folder / kObjectsFolder);
  for (const auto& [file, bytes] : objects) update(folder / file, bytes);
  update(folder / kManifestName, to_text(manifest));
  fs::remove(folder / (std::string(kManifestName) + std::string(kPartial)));
  for (const fs::path& path : list_folder(folder / kObjectsFolder)) {
    if (!objects.contains(kObjectsFolder / path.filename())) fs::remove(path);
  }
}

void expect_no_finding(const Catalog& catalog, const fs::path& pack, const Manifest& manifest,
                       std::string_view outcome) {
  std::string lines;
  for (const Finding& finding : audit(catalog, {&pack, 1}, manifest.target_ids()).findings) {
    lines += fmt::format("\n  {}: {}: {}", finding.kind, finding.path.filename().string(), finding.message);
  }
  if (!lines.empty()) fail(SENNIT_PACK_ERROR, "the pack failed its audit{}:{}", outcome, lines);
}

}  // namespace

Built build(const Catalog& catalog, const Plan& plan, const BuildOptions& options) {
  if (!plan.problems.empty()) fail(SENNIT_PACK_ERROR, "{}", fmt::join(plan.problems, "\n"));
  if (!fs::is_directory(options.sources)) {
    fail(SENNIT_PACK_ERROR, "{}: there is no such folder of kernel sources", options.sources.string());
  }
  const fs::path sources = fs::canonical(options.sources);
  check_sources(catalog, sources);
  check_destination(options.out);
  const fs::path cache = fs::weakly_canonical(fs::absolute(options.cache.folder / "."));
  const fs::path inside = cache.lexically_relative(fs::weakly_canonical(fs::absolute(options.out)));
  if (!options.cache.folder.empty() && *inside.begin() != "..") {
    fail(SENNIT_INVALID_VALUE, "cache: expected a folder outside the pack, got {}",
         options.cache.folder.string());
  }

  Built built{.manifest = {sennit_version(), {}}};
  std::vector<Compilation> compilations;
  for (const TargetPlan& target : plan.targets) {
    const Compiler compiler = find_compiler(target.target, options.compilers, cache_folder(options.cache));
    PackedTarget& packed =
        built.manifest.targets.emplace_back(PackedTarget{target.target, compiler.version, {}, {}});
    for (const size_t op : target.ops) packed.layouts[catalog[op].name] = library_layout(catalog[op]);
    for (const Job& job : target.jobs) compilations.push_back({target.target, compiler, &job});
  }
  compile_all(compilations, sources, options.cache);

  Objects objects;
  for (Compilation& compilation : compilations) {
    PackedTarget& packed = *std::ranges::find(built.manifest.targets, compilation.target, &PackedTarget::id);
    const PackedObject& object = packed.objects.emplace_back(describe(compilation));
    objects[object.file] = std::move(compilation.bytes);
    if (!compilation.was_cached) ++built.compiled;
  }

  const ScratchFolder trial;
  write_pack(trial.path(), built.manifest, objects);
  expect_no_finding(catalog, trial.path(), built.manifest, ", and nothing was published");

  make_folder(options.out);
  const FolderLock lock(options.out);
  write_pack(options.out, built.manifest, objects);
  expect_no_finding(catalog, options.out, built.manifest, " where it now lies");
  return built;
}

}  // namespace sennit::pack
