// Builds the shipped pack while CMake builds the library, before there is a `sennit` command to do it.
#include <fmt/format.h>

#include <cstdlib>

#include "core/status.h"
#include "device/device.h"
#include "ops/catalog.h"
#include "pack/build/build.h"
#include "pack/build/process.h"
#include "pack/runtime/installation.h"
#include "pack/text.h"

namespace {

using namespace sennit;
using namespace sennit::pack;

std::vector<device::Properties> cards() {
  std::vector<device::Properties> found;
  for (const DLDeviceType type : {kDLCUDA, kDLROCM}) {
    try {
      for (int i = 0; i < device::gpu_count(type); ++i) found.push_back(device::gpu({type, i}).properties());
    } catch (const Error& error) {
      // An old ROCm for a processor's own graphics must not stop the build for an NVIDIA card.
      if (found.empty()) throw;
      fmt::print(stderr, "Leaving out AMD's cards: {}\n", error.what());
    }
  }
  return found;
}

std::string native_targets() {
  std::string list;
  for (const device::Properties& card : cards()) {
    if (const std::optional<TargetId> target = best_target(card.target)) {
      list += target->name() + ",";
    } else {
      fmt::print(stderr, "Sennit has no kernels for {} ({})\n", card.name, card.target);
    }
  }
  return list;
}

void build_shipped_pack(const std::string& setting, const fs::path& share, CacheOptions cache,
                        const CompilerPaths& compilers) {
  const std::string list = setting == "native" ? native_targets() : setting;
  if (setting == "none" || (setting == "native" && list.empty())) {
    fs::remove_all(share / "pack");
    fmt::print("No GPU kernels are built, since SENNIT_TARGETS is {}{}\n", setting,
               setting == "native" ? " and this machine has no card for them" : "");
    return;
  }
  cache.parallel = static_cast<int>(parse_digits(environment("CMAKE_BUILD_PARALLEL_LEVEL")).value_or(0));
  const Tables tables = read_tables(catalog(), std::array{share / "tables"});
  const Built built = build(catalog(), make_plan(catalog(), parse_targets(list), tables),
                            {share / "pack", share / "src", std::move(cache), compilers});
  fmt::print("The pack for {} has no finding\n", join_names(built.manifest.target_ids()));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 8) {
    fmt::print(stderr, "usage: {} TARGETS SHARE CACHE NINJA NVCC SPARE_NVCC ZIG\n", argv[0]);
    return 2;
  }
  build_shipped_pack(argv[1], argv[2], {.folder = argv[3], .ninja = argv[4], .show_progress = true},
                     {.nvcc = argv[5], .spare_nvcc = argv[6], .zig = argv[7]});
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr,
                     "%s\nSENNIT_TARGETS picks the targets, and docs/install.md says what each needs.\n",
                     error.what());
  return EXIT_FAILURE;
}
