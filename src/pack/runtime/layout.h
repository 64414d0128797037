// A hash of what an op's launcher and its kernels must agree on: the headers that lay out their arguments,
// less their comments, white space, includes and paths, and each kernel's defines and block shape.
#pragma once

#include <span>

#include "pack/catalog.h"
#include "pack/files.h"

namespace sennit::pack {

inline constexpr size_t kMostSourceBytes = 16 * kMiB;

struct HeaderHash {
  std::string_view path;  // relative to src/
  std::string_view sha256;
};

// The headers as this library was compiled with them. cmake/HeaderHashes.cmake writes the definition.
std::span<const HeaderHash> compiled_headers();

std::string library_layout(const OpSpec& op);
std::string source_layout(const OpSpec& op, const fs::path& sources);

}  // namespace sennit::pack
