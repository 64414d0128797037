// AMD instructions are one to three words long, so a scan must know each encoding's length.
// tests/pack/test_disassembly.py holds this file to llvm-objdump.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "pack/object/code_object.h"
#include "pack/object/elf_file.h"

namespace sennit::pack {
namespace {

enum class Encoding { kGfx9, kGfx12, kOther };

// By EF_AMDGPU_MACH, for the machines that the table of targets lacks as well.
Encoding encoding_of(unsigned machine) {
  // gfx900 to gfx90c, gfx90a, gfx940 to gfx950, and the two generic targets
  constexpr std::array kGfx9{0x2cU, 0x2dU, 0x2eU, 0x2fU, 0x30U, 0x31U, 0x32U,
                             0x3fU, 0x40U, 0x4bU, 0x4cU, 0x4fU, 0x51U, 0x5fU};
  // gfx1200, gfx1201, gfx12-generic, gfx1250, gfx1251, gfx1250-strict
  constexpr std::array kGfx12{0x48U, 0x4eU, 0x59U, 0x49U, 0x5aU, 0xebU};
  if (std::ranges::count(kGfx9, machine) != 0) return Encoding::kGfx9;
  return std::ranges::count(kGfx12, machine) != 0 ? Encoding::kGfx12 : Encoding::kOther;
}

// Values of a source operand that make more words follow.
constexpr unsigned kLiteral = 255;
constexpr unsigned kLiteral64 = 254;  // gfx1250
constexpr unsigned kDpp16 = 250;
constexpr unsigned kSdwa = 249;  // gfx9
constexpr unsigned kDpp8 = 233;
constexpr unsigned kDpp8FetchInactive = 234;

constexpr unsigned field(uint32_t word, int high, int low) {
  return word >> low & ((2U << (high - low)) - 1);
}
constexpr bool between(unsigned value, unsigned least, unsigned most) {
  return value >= least && value <= most;
}

unsigned words_after(unsigned source) {
  if (source == kLiteral64) return 2;
  return source == kLiteral || source == kDpp16 || source == kSdwa || source == kDpp8 ||
                 source == kDpp8FetchInactive
             ? 1
             : 0;
}

unsigned words_after_scalar(unsigned source) { return source >= kLiteral64 ? words_after(source) : 0; }

// Each of the functions below notes what an instruction does, and returns its length in words.

unsigned scalar(uint32_t word, bool gfx12, Behaviour& seen) {
  const unsigned first = words_after_scalar(field(word, 7, 0));
  const unsigned either = std::max(first, words_after_scalar(field(word, 15, 8)));
  switch (field(word, 31, 23)) {
    case 0x17d:  // SOP1; s_swappc is a call
      seen.writes |= field(word, 15, 8) == (gfx12 ? 0x49 : 0x1e);
      return 1 + first;
    case 0x17e:  // SOPC
      return 1 + either;
    case 0x17f:  // SOPP: s_endpgm and s_trap
      seen.exits |= field(word, 22, 16) == (gfx12 ? 0x30 : 0x01);
      seen.traps |= field(word, 22, 16) == (gfx12 ? 0x10 : 0x12);
      return 1;
    default:
      break;
  }
  if (field(word, 31, 28) == 0xb) {  // SOPK: s_call and s_setreg_imm32
    seen.writes |= field(word, 27, 23) == (gfx12 ? 0x14 : 0x15);
    return field(word, 27, 23) == (gfx12 ? 0x13 : 0x14) ? 2 : 1;
  }
  return gfx12 && between(field(word, 29, 23), 0x45, 0x46) ? 2 : 1 + either;  // SOP2; s_fmaak, s_fmamk
}

// VOP1, VOP2 and VOPC. The listed opcodes are v_fmamk and v_fmaak, which always carry a constant.
unsigned short_vector(uint32_t word, bool gfx12) {
  const unsigned op = field(word, 30, 25);
  if (gfx12 && between(op, 0x23, 0x24)) return 3;
  if (gfx12 ? between(op, 0x2c, 0x2d) || between(op, 0x37, 0x38)
            : between(op, 0x17, 0x18) || between(op, 0x24, 0x25))
    return 2;
  return 1 + words_after(field(word, 8, 0));
}

unsigned long_gfx9(uint32_t word, Behaviour& seen) {
  const unsigned op = field(word, 24, 18);
  const bool stores = between(op, 0x18, 0x1f) || op >= 0x40;
  switch (field(word, 31, 26)) {
    case 0x30:  // SMEM
      seen.writes |= between(field(word, 25, 18), 0x10, 0x1a) || field(word, 25, 18) >= 0x40;
      break;
    case 0x34:  // VOP3, and within it VOP3P
      if (field(word, 25, 23) == 7) {
        const unsigned matrix = field(word, 22, 16);
        if (between(matrix, 0x2c, 0x7f) && !between(matrix, 0x30, 0x33) && !between(matrix, 0x58, 0x59))
          seen.features |= kMfma;
        if (between(matrix, 0x2c, 0x2e)) seen.features |= kMfmaScaled;
        if (matrix >= 0x70) seen.features |= kMfmaFp8;
      }
      if (between(field(word, 25, 16), 0x2a2, 0x2a5)) seen.features |= kFp8Convert;
      break;
    case 0x35:  // VINTRP
      return 1;
    case 0x37:  // FLAT; segment 1 is scratch
      seen.writes |= stores && field(word, 15, 14) != 1;
      break;
    case 0x38:  // MUBUF
      seen.writes |= stores || (op < 0x10 && (op & 4) != 0);
      break;
    case 0x3a:  // MTBUF
    case 0x3c:  // MIMG
      seen.writes = true;
      break;
    default:
      break;
  }
  return 2;
}

Features wmma_features(unsigned op) {
  if (op == 0x35 || op == 0x3a) return kWmmaScaled;  // the first half of a scaled WMMA
  if (op == 0x88) return kWmma | kWmmaFp4;
  if (between(op, 0x80, 0x87)) return kWmma | kWmmaFp8K128;
  return op == 0x33 || between(op, 0x40, 0x7b) ? kWmma : Features{};
}

bool is_gfx12_store(unsigned op) {
  return between(op, 0x18, 0x1d) || between(op, 0x24, 0x25) || op == 0x27 || op == 0x29 ||
         between(op, 0x33, 0x4e) || between(op, 0x50, 0x52) || between(op, 0x54, 0x56) ||
         between(op, 0x59, 0x5c) || between(op, 0x63, 0x66) || op == 0x73;
}

unsigned long_gfx12(uint32_t word, uint32_t next, Behaviour& seen) {
  const unsigned three_sources =
      2 + std::max({words_after(field(next, 8, 0)), words_after(field(next, 17, 9)),
                    words_after(field(next, 26, 18))});
  const unsigned op = field(word, 21, 14);
  switch (field(word, 31, 26)) {
    case 0x31:  // VBUFFER
      seen.writes |= is_gfx12_store(op) || ((op & 0x70) == 0 && (op & 4) != 0);
      return 3;
    case 0x32:  // VOPD, either half of which may be v_fmaak or v_fmamk
      return between(field(word, 25, 22), 1, 2) || between(field(word, 21, 17), 1, 2) ||
                     field(word, 8, 0) == kLiteral || field(next, 8, 0) == kLiteral
                 ? 3
                 : 2;
    case 0x33:  // VOP3P, VINTERP, VDSDIR, VOPD3
      if (field(word, 25, 24) != 0) return std::array{2U, 1U, 3U}[field(word, 25, 24) - 1];
      seen.features |= wmma_features(field(word, 23, 16));
      return three_sources;
    case 0x34:  // VIMAGE, which holds the tensor stores
      seen.writes = true;
      return 3;
    case 0x35:  // VOP3
      if (between(field(word, 25, 16), 0x369, 0x36c)) seen.features |= kFp8Convert;
      return three_sources;
    case 0x39:  // VSAMPLE
      return 3;
    case 0x3b:  // VFLAT; segment 1 is scratch
      seen.writes |= is_gfx12_store(op) && field(word, 25, 24) != 1;
      return 3;
    default:
      return 2;
  }
}

// For other generations: any word that looks like a vector memory access or a call counts as work.
unsigned any_word(uint32_t word, Behaviour& seen) {
  const unsigned encoding = field(word, 31, 26);
  const unsigned sop1 = field(word, 31, 23) == 0x17d ? field(word, 15, 8) : 0;
  seen.writes |=
      encoding == 0x31 || between(encoding, 0x37, 0x3c) || sop1 == 0x1e || sop1 == 0x21 || sop1 == 0x49;
  return 1;
}

Behaviour scan(std::string_view code, Encoding encoding) {
  const bool gfx12 = encoding == Encoding::kGfx12;
  const auto step = [&](uint32_t word, uint32_t next, Behaviour& seen) {
    if (encoding == Encoding::kOther) return any_word(word, seen);
    if (field(word, 31, 31) == 0) return short_vector(word, gfx12);
    if (field(word, 31, 30) == 2) return scalar(word, gfx12, seen);
    return gfx12 ? long_gfx12(word, next, seen) : long_gfx9(word, seen);
  };
  Behaviour seen;
  for (size_t at = 0; at < code.size();) {
    const uint32_t next = at + 8 <= code.size() ? load<uint32_t>(code, at + 4) : 0;
    at += slice(code, at, size_t{4} * step(load<uint32_t>(code, at), next, seen)).size();
  }
  return seen;
}

// The flags decide. The metadata's triple only lends a name to a machine that the table lacks.
std::string name_in_metadata(const ElfFile& elf) {
  const std::string_view note = elf.contents(".note");
  const size_t at = note.find("--gfx");
  if (at == std::string_view::npos) return "gfx";
  const std::string_view rest = note.substr(at + 2, 32);
  return std::string(rest.substr(0, rest.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-")));
}

// Two bits from code object version 4 on. Before it, one bit that says on or off.
Mode mode_of(const Elf64_Ehdr& header, int index) {
  if (header.e_ident[EI_ABIVERSION] < 2)
    return (header.e_flags >> (8 + index) & 1) != 0 ? Mode::kOn : Mode::kOff;
  return std::array{Mode::kAny, Mode::kAny, Mode::kOff, Mode::kOn}[header.e_flags >> (8 + 2 * index) & 3];
}

// A kernel descriptor begins with it.
uint32_t shared_bytes_of(const ElfFile& elf, const ElfFile::Symbol& descriptor) {
  const ElfFile::Section& section = elf.section(descriptor.section);
  return load<uint32_t>(elf.contents(section), descriptor.entry.st_value - section.header.sh_addr);
}

}  // namespace

CodeObject read_hsaco(ElfFile& elf) {
  const Elf64_Ehdr& header = elf.header();
  CodeObject object;
  if (const Target* target = find_target({Vendor::kAmd, header.e_flags & 0xff})) {
    object.target = TargetId{.target = target, .sramecc = mode_of(header, 1), .xnack = mode_of(header, 0)};
    object.target_name = object.target->name();
  } else {
    object.target_name = fmt::format("{} (machine {:#x})", name_in_metadata(elf), header.e_flags & 0xff);
  }
  const Encoding encoding = encoding_of(header.e_flags & 0xff);

  // An entry point is a function that has a kernel descriptor.
  constexpr std::string_view kDescriptor = ".kd";
  const std::vector<ElfFile::Symbol> symbols = elf.symbols();
  std::map<std::string_view, const ElfFile::Symbol*> descriptors;
  std::set<uint64_t> starts;
  for (const ElfFile::Symbol& symbol : symbols) {
    if (symbol.is_function()) starts.insert(symbol.entry.st_value);
    if (symbol.name.ends_with(kDescriptor))
      descriptors.emplace(symbol.name.substr(0, symbol.name.size() - kDescriptor.size()), &symbol);
  }
  for (const ElfFile::Symbol& symbol : symbols) {
    if (!symbol.is_function()) continue;
    const auto descriptor = descriptors.extract(symbol.name);
    if (descriptor.empty()) continue;
    const ElfFile::Section& section = elf.section(symbol.section);
    const uint64_t start = symbol.entry.st_value;
    // Hand-written assembly often gives no size, and ends where the next function starts.
    const auto next = starts.upper_bound(start);
    const uint64_t end =
        std::min(next == starts.end() ? UINT64_MAX : *next, section.header.sh_addr + section.header.sh_size);
    const std::string_view code = slice(elf.contents(section), start - section.header.sh_addr,
                                        symbol.entry.st_size != 0 ? symbol.entry.st_size : end - start);
    object.entries.push_back({std::string(symbol.name), code.size(), scan(elf.claim_code(code), encoding),
                              shared_bytes_of(elf, *descriptor.mapped())});
  }
  return object;
}

}  // namespace sennit::pack
