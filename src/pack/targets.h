// The one table of GPU targets. No other code reads or compares their names.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pack/release.h"

namespace sennit::pack {

enum class Vendor { kNvidia, kAmd };

// Groups of instructions that some target lacks.
using Features = uint32_t;
enum Feature : Features {
  kCpAsync = 1U << 0,
  kMmaBf16 = 1U << 1,
  kFp8Convert = 1U << 2,
  kMmaFp8 = 1U << 3,
  kPdl = 1U << 4,
  kTma = 1U << 5,
  kClusters = 1U << 6,
  kSetMaxNReg = 1U << 7,
  kWgmma = 1U << 8,
  kTcgen05 = 1U << 9,
  kMfma = 1U << 10,
  kMfmaFp8 = 1U << 11,
  kMfmaScaled = 1U << 12,
  kWmma = 1U << 13,
  kWmmaFp8K128 = 1U << 14,
  kWmmaScaled = 1U << 15,
  kWmmaFp4 = 1U << 16,
};

// src/gpu/ does without these where the hardware lacks them, so a kernel need not declare them.
inline constexpr Features kFeaturesWithFallback = kFp8Convert | kPdl;

// Every feature that is named, alone or as in "mfma|wmma". Throws on a name that it does not know.
Features parse_features(std::span<const std::string> names);
std::vector<std::string> feature_names(Features features);

// Which devices can load a target's binaries.
enum class Reach {
  kOwnChip,
  kLaterMinors,  // compute capability X.y runs on X.z, where z >= y
};

// What an ELF file says that it was built for.
struct ElfIdentity {
  Vendor vendor;
  unsigned machine;  // the SM number, or EF_AMDGPU_MACH
  char suffix = 0;   // 'a' or 'f'
  bool operator==(const ElfIdentity&) const = default;
};

struct Target {
  std::string_view name;
  std::string_view family;  // the targets that share tuned rows, named after the plainest
  ElfIdentity elf;
  Release oldest_compiler;  // of nvcc or Clang, that takes the sources for this target
  int wave_size;
  unsigned shared_bytes;  // the most that a block can have, on the roomiest device that loads the target
  Features features;
  Reach reach;

  [[nodiscard]] bool names_family() const { return name == family; }
  [[nodiscard]] bool same_family(const Target& other) const { return family == other.family; }
};

std::span<const Target> all_targets();

enum class Mode { kAny, kOff, kOn };

// A target with AMD's optional modes: "gfx942:sramecc+:xnack-".
struct TargetId {
  const Target* target = nullptr;
  Mode sramecc = Mode::kAny;
  Mode xnack = Mode::kAny;

  [[nodiscard]] std::string name() const;
  [[nodiscard]] bool agrees_with(const TargetId& other) const;  // one target, and no opposite modes
  bool operator==(const TargetId&) const = default;
};

// These throw SENNIT_INVALID_VALUE, with the names that are known.
TargetId parse_target(std::string_view text);
std::vector<TargetId> parse_targets(std::string_view list);  // with commas; "release" stands for several

bool is_target(std::string_view text);
const Target* find_target(const ElfIdentity& identity);  // null if it is not in the table
std::string cuda_name(const ElfIdentity& identity);      // also for those that are not
std::string join_names(std::span<const TargetId> targets);

// Whether a device, named as its driver reports it, can load binaries for `target`.
bool can_load(std::string_view device, const TargetId& target);

// The target that gets the most from a device, if any can be loaded there.
std::optional<TargetId> best_target(std::string_view device);

// Whether a device's FP8 is of the `fnuz` kind. It is cheap enough to ask on every call.
bool uses_fnuz(std::string_view device);

// Of two targets that one device can load, whether `a` gets more from it.
bool is_better(const TargetId& a, const TargetId& b);

}  // namespace sennit::pack
