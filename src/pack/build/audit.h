// Checks packs, build caches and anyone's code objects by what is in them. Names count for nothing.
#pragma once

#include "pack/catalog.h"
#include "pack/object/code_object.h"

namespace sennit::pack {

struct Finding {
  // corrupt, missing, extra, hash, target, hollow, instruction, undeclared, shared, layout or stale
  std::string_view kind;
  fs::path path;
  std::string message;
};

struct AuditedObject {
  fs::path path;
  CodeObject contents;
};

struct Audit {
  std::vector<AuditedObject> objects;
  std::vector<Finding> findings;
};

// With `asked`, every object must be for one of those targets, and each of them must have an object.
// Nothing that is in or missing from `paths` makes this throw.
Audit audit(const Catalog& catalog, std::span<const fs::path> paths, std::span<const TargetId> asked);

// What a pack's folder may hold besides its manifest and objects: tuned tables, and hidden files.
bool may_lie_in_pack(const fs::path& path);

}  // namespace sennit::pack
