// The GPU compilers: where they are, which targets they know, and the flags for a kernel.
#pragma once

#include "pack/build/plan.h"

namespace sennit::pack {

// An empty path is looked for: nvcc in CUDA_HOME and PATH, clang in ROCM_PATH and PATH.
struct CompilerPaths {
  fs::path nvcc{};
  fs::path clang{};
  // What pip installed. They are tried last, and may be empty.
  fs::path spare_nvcc{};
  fs::path zig{};
};

struct Compiler {
  fs::path path;
  std::string version;  // one line, with no path in it
};

// The first compiler that is new enough and knows the target. Throws with what is against each one if there
// is none. It writes to `cache` only if it comes to Zig.
Compiler find_compiler(const TargetId& target, const CompilerPaths& paths, const fs::path& cache);

// All of the command but the files that it writes.
std::vector<std::string> compile_command(const Compiler& compiler, const TargetId& target,
                                         const fs::path& sources, const Job& job);

// What makes the compiler list the headers of `object`, in a file of that name and ".d".
std::vector<std::string> dependency_flags(const TargetId& target, const std::string& object);

// The line that shows that a compiler left out code which the target cannot run, if there is one. Some
// compilers say so and still succeed.
std::string_view missing_feature_diagnostic(std::string_view log);

}  // namespace sennit::pack
