// From a plan to an audited pack.
#pragma once

#include "pack/build/cache.h"
#include "pack/runtime/manifest.h"

namespace sennit::pack {

struct BuildOptions {
  fs::path out;
  fs::path sources;
  CacheOptions cache{};
  CompilerPaths compilers{};
};

struct Built {
  Manifest manifest;
  size_t compiled = 0;  // objects that were not in the cache
};

// Throws on any problem of the plan, failed job or finding, and `out` then stays as it was. Tuned tables
// in `out` are kept.
Built build(const Catalog& catalog, const Plan& plan, const BuildOptions& options);

}  // namespace sennit::pack
