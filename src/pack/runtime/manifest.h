// The two JSON records: a pack's manifest, and the receipt beside each object in a build cache.
#pragma once

#include <map>

#include "pack/files.h"
#include "pack/targets.h"

namespace sennit::pack {

inline constexpr int kManifestVersion = 1;
inline constexpr size_t kMostManifestBytes = 4 * kMiB;
inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr std::string_view kObjectsFolder = "objects";

struct PackedObject {
  std::string file;  // "objects/<name>"
  std::string sha256;
  std::string source;
  std::vector<std::string> defines;
  std::map<std::string, Features> kernels;  // and what each declared
};

struct PackedTarget {
  TargetId id;
  std::string compiler;
  std::map<std::string, std::string> layouts;  // of the ops that it serves
  std::vector<PackedObject> objects;
};

struct Manifest {
  std::string built_by;  // Sennit's version
  std::vector<PackedTarget> targets;

  [[nodiscard]] std::vector<TargetId> target_ids() const;
};

// What an object was built from. It is written last, so an object that has none is never used.
struct Receipt {
  TargetId target;
  std::string compiler;
  std::string sha256;
  std::map<std::string, std::string> inputs;  // each source file's path and hash
};

// Errors are SENNIT_PACK_ERROR and begin with `file`.
Manifest parse_manifest(std::string_view text, const std::string& file);
Receipt parse_receipt(std::string_view text, const std::string& file);
Manifest read_manifest(const fs::path& pack);

std::string to_text(const Manifest& manifest);
std::string to_text(const Receipt& receipt);

}  // namespace sennit::pack
