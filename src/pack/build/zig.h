// PyPI's `ziglang` carries Clang and lld inside one program, which serves machines that have neither.
#pragma once

#include "pack/files.h"

namespace sennit::pack {

// A `clang++` that runs them with their usual command lines: a script, in a folder below `cache`.
fs::path clang_inside(const fs::path& zig, const fs::path& cache);

}  // namespace sennit::pack
