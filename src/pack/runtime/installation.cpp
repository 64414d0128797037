#include "pack/runtime/installation.h"

#include <dlfcn.h>

#include <climits>

#include "core/status.h"
#include "pack/object/code_object.h"
#include "pack/release.h"
#include "pack/runtime/layout.h"
#include "pack/sha256.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

// Taken as the library loads, since the loader's path may be relative to a folder that the process leaves.
const struct OwnPath {
  std::array<char, PATH_MAX> text{};

  OwnPath() noexcept {
    Dl_info info{};
    const bool has_path = ::dladdr(this, &info) != 0 && std::strchr(info.dli_fname, '/') != nullptr;
    if (::realpath(has_path ? info.dli_fname : "/proc/self/exe", text.data()) == nullptr) text.front() = '\0';
  }
} kOwnPath;

std::string build_advice(std::span<const TargetId> targets, const fs::path& out) {
  return fmt::format("`sennit pack build --targets {} --out {}`", join_names(targets), out.string());
}

// A build replaces the whole pack, so it must name every target.
std::string rebuild_advice(const Pack& pack) { return build_advice(pack.manifest.target_ids(), pack.folder); }

std::optional<Release> cuda_release(const PackedTarget& target) {
  return target.id.target->elf.vendor == Vendor::kNvidia ? compiler_release(target.compiler) : std::nullopt;
}

// A driver loads no cubin of a later major release. Those of a later minor one it may.
void check_driver(const Route& route, const device::Properties& device) {
  const std::optional<Release> built_by = cuda_release(*route.target);
  if (!built_by || built_by->major <= driver_release(device.driver_version).major) return;
  fail(SENNIT_UNSUPPORTED, "{}: is too new for the driver: {}", route.pack->folder.string(),
       how_newer_than_driver(route, device));
}

Route make_route(const Installation& installation, size_t op, const Pack& pack, const PackedTarget& target,
                 int max_shared_bytes) {
  const OpSpec& spec = installation.catalog()[op];
  std::vector<const PackedObject*> objects;
  std::vector<std::string> absent;
  for (const KernelSpec& kernel : spec.kernels) {
    const auto object = std::ranges::find_if(
        target.objects, [&](const PackedObject& o) { return o.kernels.contains(kernel.entry_point()); });
    std::string reason = why_not_built(kernel, *target.id.target);
    if (reason.empty() && object == target.objects.end()) reason = "is not in the pack";
    if (reason.empty() && int64_t{kernel.shared_bytes} > max_shared_bytes) {
      reason = fmt::format("needs {} bytes of shared memory, and the device has {}", kernel.shared_bytes,
                           max_shared_bytes);
    }
    objects.push_back(reason.empty() ? &*object : nullptr);
    absent.push_back(std::move(reason));
  }
  return {&pack, &target, std::move(objects),
          Selector(installation.catalog(), op, *target.id.target, std::move(absent), installation.tables())};
}

}  // namespace

fs::path share_folder() {
  constexpr int kLevels = 3;  // from a build folder, lib/, or lib/<triplet>/
  fs::path folder = kOwnPath.text.data();
  for (int level = 0; level < kLevels && folder.has_parent_path(); ++level) {
    folder = folder.parent_path();
    std::error_code ignored;
    if (fs::is_directory(folder / "share/sennit", ignored)) return folder / "share/sennit";
  }
  return {};
}

std::vector<fs::path> search_path() {
  std::vector<fs::path> places;
  const std::string setting = environment("SENNIT_PATH");
  for (const std::string_view entry : split(setting, ':')) {
    if (entry.empty()) continue;
    std::error_code ignored;
    if (!fs::exists(entry, ignored))
      fail(SENNIT_PACK_ERROR, "SENNIT_PATH: there is no such folder or table as {}", entry);
    places.push_back(fs::absolute(entry));
  }
  if (const fs::path share = share_folder(); !share.empty())
    places.insert(places.end(), {share / "pack", share / "tables"});
  return places;
}

bool holds_pack(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / kManifestName, ignored) || fs::exists(folder / kObjectsFolder, ignored);
}

// Editors and spreadsheets keep their lock files beside a table, under such names.
bool is_table(const fs::path& path) {
  const std::string name = lower(path.filename().string());
  return name.ends_with(".csv") && !name.starts_with('.') && !name.starts_with("~$");
}

std::vector<fs::path> tables_in(const fs::path& place) {
  if (fs::is_regular_file(place)) return {place};
  std::vector<fs::path> paths = list_folder(place);
  std::erase_if(paths, [](const fs::path& path) { return !is_table(path); });
  return paths;
}

Tables read_tables(const Catalog& catalog, std::span<const fs::path> places) {
  Tables tables;
  for (const fs::path& place : places) tables.add_layer(catalog, tables_in(place));
  return tables;
}

Installation::Installation(const Catalog& catalog, std::span<const fs::path> places)
    : catalog_(catalog), tables_(read_tables(catalog, places)) {
  for (const fs::path& place : places) {
    if (holds_pack(place)) packs_.push_back({place, read_manifest(place)});
  }
}

std::string why_outdated(const Pack& pack, const PackedTarget& target, const OpSpec& op) {
  const auto layout = target.layouts.find(op.name);
  if (layout == target.layouts.end() || layout->second == library_layout(op)) return {};
  return fmt::format(
      "{}: its {} kernels, from Sennit {}, take another argument layout than this library passes; run {}",
      pack.folder.string(), op.name, quote(pack.manifest.built_by), rebuild_advice(pack));
}

template <class Fits>
std::optional<Route> Installation::first_route(size_t op, int max_shared_bytes, Fits fits) const {
  std::vector<std::string> outdated;
  for (const Pack& pack : packs_) {
    const PackedTarget* best = nullptr;
    for (const PackedTarget& target : pack.manifest.targets) {
      if (!fits(target.id) || !target.layouts.contains(catalog_.at(op).name)) continue;
      if (best == nullptr || is_better(target.id, best->id)) best = &target;
    }
    if (best == nullptr) continue;
    if (std::string why = why_outdated(pack, *best, catalog_[op]); !why.empty()) {
      outdated.push_back(std::move(why));
      continue;
    }
    Route route = make_route(*this, op, pack, *best, max_shared_bytes);
    route.passed_over = std::move(outdated);
    return route;
  }
  if (!outdated.empty()) fail(SENNIT_PACK_ERROR, "{}", outdated.front());
  return std::nullopt;
}

std::optional<Route> Installation::route(size_t op, const TargetId& target) const {
  return first_route(op, INT_MAX, [&](const TargetId& id) { return id.agrees_with(target); });
}

Route Installation::route(size_t op, const device::Properties& device) const {
  std::optional<Route> found = first_route(op, device.max_shared_bytes,
                                           [&](const TargetId& id) { return can_load(device.target, id); });
  if (found) {
    check_driver(*found, device);
    return std::move(*found);
  }
  const OpSpec& spec = catalog_.at(op);
  const std::optional<TargetId> best = best_target(device.target);
  if (!best || !exists_for(spec, *best->target)) {
    fail(SENNIT_UNSUPPORTED, "{}: Sennit has no kernel that a {} device can run", spec.name, device.target);
  }
  std::string searched;
  for (const Pack& pack : packs_) {
    searched += fmt::format("; {} has {}", pack.folder.string(), join_names(pack.manifest.target_ids()));
  }
  fail(SENNIT_UNSUPPORTED, "{}: no pack has its kernels for this {} device{}. Run {} and set SENNIT_PATH=DIR",
       spec.name, device.target, searched, build_advice({&*best, 1}, "DIR"));
}

std::string how_newer_than_driver(const Route& route, const device::Properties& device) {
  const std::optional<Release> built_by = cuda_release(*route.target);
  const Release driver = driver_release(device.driver_version);
  if (!built_by || *built_by <= driver) return {};
  const TargetId best = best_target(device.target).value_or(route.target->id);
  return fmt::format(
      "its {} kernels were built with CUDA {}, and the driver is for CUDA {}. Update the driver, or run {} "
      "with --nvcc naming one of CUDA {} and set SENNIT_PATH=DIR",
      route.target->id.name(), built_by->name(), driver.name(), build_advice({&best, 1}, "DIR"),
      std::max(driver, best.target->oldest_compiler).name());
}

std::string read_verified(const Route& route, const PackedObject& object) {
  const fs::path path = route.pack->folder / object.file;
  const auto refuse = [&](std::string_view why) {
    fail(SENNIT_PACK_ERROR, "{}: {}; run {}", path.string(), why, rebuild_advice(*route.pack));
  };
  if (!fs::exists(path)) refuse("is missing, so the pack is damaged, or was replaced while this process ran");
  std::string bytes = read_file(path, kMostObjectBytes);
  if (sha256(bytes) != object.sha256) refuse("does not have the hash that the manifest gives");
  const CodeObject contents = read_code_object(bytes);
  if (!contents.is_exactly_for(route.target->id)) {
    refuse(fmt::format("is for {}, but is labelled {}", contents.target_name, route.target->id.name()));
  }
  return bytes;
}

}  // namespace sennit::pack
