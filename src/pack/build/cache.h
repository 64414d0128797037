// The build cache: a folder in which Ninja keeps objects, each with a receipt of what it was built from.
#pragma once

#include "pack/build/compiler.h"

namespace sennit::pack {

inline constexpr std::string_view kReceiptSuffix = ".receipt";

struct CacheOptions {
  fs::path folder{};  // empty: sennit/ in the user's cache folder
  fs::path ninja{};   // empty: from PATH
  int parallel = 0;   // 0: as Ninja sees fit
  bool show_progress = false;
};

fs::path cache_folder(const CacheOptions& options);

struct Compilation {
  TargetId target;
  Compiler compiler;
  const Job* job;

  std::string bytes{};  // the result
  bool was_cached = false;
};

// Brings each one's bytes up to date. Builds into one cache take turns. Throws with the log of each job
// that failed.
void compile_all(std::span<Compilation> compilations, const fs::path& sources, const CacheOptions& options);

bool is_cache(const fs::path& folder);

// Why a cached object no longer follows from its sources, or nothing. It goes by contents, not by times.
std::string why_stale(const fs::path& object);

}  // namespace sennit::pack
