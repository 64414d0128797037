// A view of a 64-bit little-endian ELF file that trusts none of its offsets.
#pragma once

#include <elf.h>

#include <cstring>
#include <string_view>
#include <vector>

namespace sennit::pack {

// These throw SENNIT_PACK_ERROR where the range is not inside `bytes`.
std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size);

template <class T>
T load(std::string_view bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, slice(bytes, offset, sizeof value).data(), sizeof value);
  return value;
}

class ElfFile {
 public:
  struct Section {
    std::string_view name;
    Elf64_Shdr header;
  };
  struct Symbol {
    std::string_view name;
    Elf64_Sym entry;
    size_t section;

    [[nodiscard]] bool is_function() const { return ELF64_ST_TYPE(entry.st_info) == STT_FUNC; }
  };

  explicit ElfFile(std::string_view bytes);

  [[nodiscard]] const Elf64_Ehdr& header() const { return header_; }
  [[nodiscard]] const Section& section(size_t index) const;
  [[nodiscard]] std::string_view contents(const Section& section) const;
  [[nodiscard]] std::string_view contents(std::string_view section_name) const;  // empty if it has none
  [[nodiscard]] std::vector<Symbol> symbols() const;

  // Counts code towards the file's size, which symbols that overlap could have a reader scan without end.
  std::string_view claim_code(std::string_view code);

 private:
  [[nodiscard]] const Section* find(uint32_t type) const;

  std::string_view bytes_;
  Elf64_Ehdr header_{};
  std::vector<Section> sections_;
  size_t code_claimed_ = 0;
};

}  // namespace sennit::pack
