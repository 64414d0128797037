#include "pack/object/elf_file.h"

#include "core/status.h"

namespace sennit::pack {
namespace {

// Names may share their tails, so their total length is not bounded by the file's.
class Names {
 public:
  explicit Names(std::string_view table) : table_(table), budget_(table.size() * 16 + 4096) {}

  std::string_view at(uint32_t offset) {
    const size_t end = table_.find('\0', offset);
    if (end == std::string_view::npos || end - offset > budget_) {
      fail(SENNIT_PACK_ERROR, "a name runs past its string table");
    }
    budget_ -= end - offset;
    return table_.substr(offset, end - offset);
  }

 private:
  std::string_view table_;
  size_t budget_;
};

void check_magic(std::string_view bytes) {
  if (bytes.starts_with(ELFMAG)) return;
  if (bytes.starts_with("\x50\xed\x55\xba")) {
    fail(SENNIT_PACK_ERROR, "it is a fat binary; take out its cubins with `cuobjdump -xelf all`");
  }
  if (bytes.starts_with("__CLANG_OFFLOAD_BUNDLE__") || bytes.starts_with("CCOB")) {
    fail(SENNIT_PACK_ERROR,
         "it is an offload bundle; take out its objects with `clang-offload-bundler --unbundle`");
  }
  fail(SENNIT_PACK_ERROR, "it is {}", bytes.empty() ? "empty" : "not an ELF file");
}

}  // namespace

std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    fail(SENNIT_PACK_ERROR, "it is truncated or corrupt: {} bytes at offset {} do not fit in {}", size,
         offset, bytes.size());
  }
  return bytes.substr(offset, size);
}

ElfFile::ElfFile(std::string_view bytes) : bytes_(bytes) {
  check_magic(bytes);
  header_ = load<Elf64_Ehdr>(bytes, 0);
  if (header_.e_ident[EI_CLASS] != ELFCLASS64 || header_.e_ident[EI_DATA] != ELFDATA2LSB) {
    fail(SENNIT_PACK_ERROR, "it is not a 64-bit little-endian ELF file");
  }
  if (header_.e_shoff == 0 || header_.e_shentsize != sizeof(Elf64_Shdr)) {
    fail(SENNIT_PACK_ERROR, "it has no readable section table");
  }
  // A cubin ends with its program headers, so this is where a cut shows.
  slice(bytes, header_.e_phoff, uint64_t{header_.e_phnum} * header_.e_phentsize);

  // Counts too large for the header are kept in section 0.
  const auto first = load<Elf64_Shdr>(bytes, header_.e_shoff);
  const uint64_t count =
      header_.e_shnum != 0 ? header_.e_shnum : std::min<uint64_t>(first.sh_size, UINT32_MAX);
  const std::string_view table = slice(bytes, header_.e_shoff, count * sizeof(Elf64_Shdr));
  for (uint64_t i = 0; i < count; ++i)
    sections_.push_back({{}, load<Elf64_Shdr>(table, i * sizeof(Elf64_Shdr))});
  Names names(contents(section(header_.e_shstrndx == SHN_XINDEX ? first.sh_link : header_.e_shstrndx)));
  for (Section& entry : sections_) entry.name = names.at(entry.header.sh_name);
}

const ElfFile::Section& ElfFile::section(size_t index) const {
  if (index >= sections_.size()) {
    fail(SENNIT_PACK_ERROR, "it refers to section {}, but has {}", index, sections_.size());
  }
  return sections_[index];
}

std::string_view ElfFile::contents(const Section& section) const {
  if (section.header.sh_type == SHT_NOBITS) return {};
  return slice(bytes_, section.header.sh_offset, section.header.sh_size);
}

std::string_view ElfFile::contents(std::string_view section_name) const {
  const auto found = std::ranges::find(sections_, section_name, &Section::name);
  return found == sections_.end() ? std::string_view() : contents(*found);
}

const ElfFile::Section* ElfFile::find(uint32_t type) const {
  const auto found =
      std::ranges::find(sections_, type, [](const Section& entry) { return entry.header.sh_type; });
  return found == sections_.end() ? nullptr : &*found;
}

std::vector<ElfFile::Symbol> ElfFile::symbols() const {
  const Section* table = find(SHT_SYMTAB);
  if (table == nullptr) table = find(SHT_DYNSYM);
  if (table == nullptr) return {};
  const Section* extended = find(SHT_SYMTAB_SHNDX);
  const std::string_view entries = contents(*table);
  Names names(contents(section(table->header.sh_link)));
  std::vector<Symbol> symbols;
  for (size_t i = 0; i < entries.size() / sizeof(Elf64_Sym); ++i) {
    const auto entry = load<Elf64_Sym>(entries, i * sizeof(Elf64_Sym));
    const bool is_extended = entry.st_shndx == SHN_XINDEX && extended != nullptr;
    symbols.push_back(
        {names.at(entry.st_name), entry,
         is_extended ? load<Elf64_Word>(contents(*extended), i * sizeof(Elf64_Word)) : entry.st_shndx});
  }
  return symbols;
}

std::string_view ElfFile::claim_code(std::string_view code) {
  constexpr size_t kAliases = 4;  // a linker may fold identical kernels into one
  code_claimed_ += code.size();
  if (code_claimed_ > kAliases * bytes_.size()) fail(SENNIT_PACK_ERROR, "its entry points overlap");
  return code;
}

}  // namespace sennit::pack
