// What a cubin or hsaco really is, from its bytes alone.
#pragma once

#include "pack/files.h"
#include "pack/targets.h"

namespace sennit::pack {

inline constexpr size_t kMostObjectBytes = 256 * kMiB;

// What a pass over an entry point's instructions met.
struct Behaviour {
  Features features = 0;
  bool writes = false;  // memory that outlives the kernel, or calls code that may
  bool exits = false;
  bool traps = false;
};

struct EntryPoint {
  std::string name;
  size_t code_bytes;
  std::optional<Behaviour> behaviour;  // nothing for an instruction set that is not read
  uint32_t shared_bytes = 0;           // what an AMD kernel reserves itself, before any that a launch adds

  // Why it can do no work, or nothing.
  [[nodiscard]] std::string_view why_hollow() const;
};

struct CodeObject {
  std::string target_name;
  std::optional<TargetId> target;  // nothing if it is not in the table of targets
  std::vector<EntryPoint> entries;
  const Target* or_family = nullptr;  // sm_100f, where nothing in an sm_100 object tells the two apart
  bool is_library = false;            // it has functions, and is yet to be linked

  [[nodiscard]] bool is_exactly_for(const TargetId& id) const {
    return target == id || id.target == or_family;
  }
  // As that, but a mode that either leaves open agrees with any.
  [[nodiscard]] bool is_for(const TargetId& id) const {
    return is_exactly_for(id) || (target && target->agrees_with(id));
  }
};

// Throws SENNIT_PACK_ERROR with a reason that reads after a file's name.
CodeObject read_code_object(std::string_view bytes);

std::string_view object_extension(Vendor vendor);
bool has_object_extension(const fs::path& path);

class ElfFile;
CodeObject read_cubin(ElfFile& elf);
CodeObject read_hsaco(ElfFile& elf);

}  // namespace sennit::pack
