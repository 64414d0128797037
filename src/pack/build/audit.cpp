#include "pack/build/audit.h"

#include <fmt/ranges.h>

#include <set>

#include "core/status.h"
#include "pack/build/cache.h"
#include "pack/runtime/installation.h"
#include "pack/runtime/layout.h"
#include "pack/sha256.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

class Auditor {
 public:
  Auditor(const Catalog& catalog, std::span<const TargetId> asked) : catalog_(catalog), asked_(asked) {}

  Audit run(std::span<const fs::path> paths) && {
    for (const fs::path& path : paths) {
      const size_t before = audit_.objects.size() + audit_.findings.size();
      attempt(path, [&] { visit(path); });
      if (audit_.objects.size() + audit_.findings.size() == before)
        report("missing", path, "holds no code object");
    }
    for (const TargetId& id : asked_) {
      const auto serves = [&](const AuditedObject& object) { return object.contents.is_for(id); };
      if (std::ranges::any_of(audit_.objects, serves)) continue;
      report("missing", paths.size() == 1 ? paths.front() : "",
             fmt::format("no object is for {}", id.name()));
    }
    return std::move(audit_);
  }

 private:
  void report(std::string_view kind, const fs::path& path, std::string message) {
    audit_.findings.push_back({kind, path, std::move(message)});
  }

  // A failure to read is a finding, and the audit goes on.
  template <class Step>
  void attempt(const fs::path& path, Step step) {
    try {
      step();
    } catch (const std::runtime_error& error) {
      std::string_view message = error.what();
      if (message.starts_with(path.string() + ": ")) message.remove_prefix(path.string().size() + 2);
      report("corrupt", path, std::string(message));
    }
  }

  void visit(const fs::path& path) {
    if (!fs::exists(path)) return report("missing", path, "there is no such file or folder");
    if (!fs::is_directory(path)) return (void)check_object(path, read_file(path, kMostObjectBytes), nullptr);
    if (is_cache(path)) return check_cache(path);
    if (holds_pack(path)) return check_pack(path);
    for (const fs::path& child : list_folder(path)) {
      const bool is_folder = fs::is_directory(fs::symlink_status(child));
      if (is_folder || has_object_extension(child) || child.extension() == ".co")
        attempt(child, [&] { visit(child); });
    }
  }

  const CodeObject& check_object(const fs::path& path, std::string_view bytes, const TargetId* claimed) {
    const CodeObject& object =
        audit_.objects.emplace_back(AuditedObject{path, read_code_object(bytes)}).contents;
    const auto is_it = [&](const TargetId& id) { return object.is_for(id); };
    if (claimed != nullptr && !object.is_exactly_for(*claimed)) {
      report("target", path,
             fmt::format("is for {}, but is labelled {}", object.target_name, claimed->name()));
    } else if (!asked_.empty() && std::ranges::none_of(asked_, is_it)) {
      report("target", path,
             fmt::format("is for {}, but {} was asked for", object.target_name, join_names(asked_)));
    }
    if (object.entries.empty() && !object.is_library) report("hollow", path, "has no entry point");
    const TargetId* runs_on = claimed != nullptr || !object.target ? claimed : &*object.target;
    for (const EntryPoint& entry : object.entries) {
      if (const std::string_view why = entry.why_hollow(); !why.empty()) {
        report("hollow", path, fmt::format("entry point {} is hollow: {}", quote(entry.name), why));
      }
      const Features lacking =
          runs_on != nullptr && entry.behaviour ? entry.behaviour->features & ~runs_on->target->features : 0;
      if (lacking == 0) continue;
      report("instruction", path,
             fmt::format("{} uses {}, which {} lacks", quote(entry.name),
                         fmt::join(feature_names(lacking), ", "), runs_on->name()));
    }
    return object;
  }

  void check_entry(const fs::path& path, const EntryPoint& entry, Features declared, const Target& target) {
    const Features used = entry.behaviour.value_or(Behaviour{}).features;
    if (const Features undeclared = used & ~(declared | kFeaturesWithFallback)) {
      report("undeclared", path,
             fmt::format("{} uses {}, which it does not declare", quote(entry.name),
                         fmt::join(feature_names(undeclared), ", ")));
    }
    const uint64_t shared_bytes = uint64_t{entry.shared_bytes} + shared_bytes_at_launch(entry.name);
    if (shared_bytes <= target.shared_bytes) return;
    report("shared", path,
           fmt::format("{} takes {} bytes of shared memory, and {} has {}", quote(entry.name), shared_bytes,
                       target.name, target.shared_bytes));
  }

  [[nodiscard]] unsigned shared_bytes_at_launch(const std::string& name) const {
    for (const OpSpec& op : catalog_) {
      const auto kernel = std::ranges::find(op.kernels, name, &KernelSpec::name);
      if (kernel != op.kernels.end()) return kernel->shared_bytes;
    }
    return 0;
  }

  void check_packed(const fs::path& path, const PackedObject& packed, const TargetId& claimed) {
    if (!fs::exists(path)) return report("missing", path, "is in the manifest, but not in the pack");
    const std::string bytes = read_file(path, kMostObjectBytes);
    if (sha256(bytes) != packed.sha256)
      report("hash", path, "does not have the hash that the manifest gives");
    const CodeObject& object = check_object(path, bytes, &claimed);
    for (const auto& [name, declared] : packed.kernels) {
      const auto entry = std::ranges::lower_bound(object.entries, name, {}, &EntryPoint::name);
      if (entry == object.entries.end() || entry->name != name) {
        report("missing", path, fmt::format("has no entry point {}", quote(name)));
      } else {
        check_entry(path, *entry, declared, *claimed.target);
      }
    }
  }

  void check_ops(const fs::path& pack, const PackedTarget& target) {
    for (const OpSpec& op : catalog_) {
      const auto layout = target.layouts.find(op.name);
      if (layout == target.layouts.end()) {
        if (exists_for(op, *target.id.target))
          report("missing", pack, fmt::format("has no {} for {}", op.name, target.id.name()));
      } else if (layout->second != library_layout(op)) {
        report("layout", pack,
               fmt::format("{} for {} takes other arguments than this Sennit passes", op.name,
                           target.id.name()));
      }
    }
  }

  void check_pack(const fs::path& pack) {
    const fs::path manifest_path = pack / kManifestName;
    if (!fs::exists(manifest_path))
      return report("missing", manifest_path, "the pack has objects but no manifest");
    Manifest manifest;
    attempt(manifest_path, [&] { manifest = read_manifest(pack); });
    std::set<fs::path> listed{manifest_path};
    for (const PackedTarget& target : manifest.targets) {
      check_ops(pack, target);
      for (const PackedObject& object : target.objects) {
        const fs::path path = pack / object.file;
        listed.insert(path);
        attempt(path, [&] { check_packed(path, object, target.id); });
      }
    }
    if (manifest.targets.empty()) return;
    for (const fs::path& path : list_files_below(pack)) {
      const bool allowed =
          listed.contains(path) || may_lie_in_pack(pack / *path.lexically_relative(pack).begin());
      if (!allowed) report("extra", path, "is not in the manifest");
    }
    attempt(pack, [&] { Tables().add_layer(catalog_, tables_in(pack)); });
  }

  void check_cache(const fs::path& cache) {
    for (const fs::path& path : list_folder(cache)) {
      if (path.extension() == kPartial) report("stale", path, "was left by a build that did not finish");
      if (!has_object_extension(path)) continue;
      if (std::string why = why_stale(path); !why.empty()) {
        report("stale", path, std::move(why));
        continue;
      }
      const std::string receipt = path.string() + std::string(kReceiptSuffix);
      attempt(path, [&] {
        const TargetId claimed = parse_receipt(read_file(receipt, kMostManifestBytes), receipt).target;
        check_object(path, read_file(path, kMostObjectBytes), &claimed);
      });
    }
  }

  const Catalog& catalog_;
  std::span<const TargetId> asked_;
  Audit audit_;
};

}  // namespace

Audit audit(const Catalog& catalog, std::span<const fs::path> paths, std::span<const TargetId> asked) {
  return Auditor(catalog, asked).run(paths);
}

bool may_lie_in_pack(const fs::path& path) {
  return is_table(path) || path.filename().string().starts_with('.');
}

}  // namespace sennit::pack
