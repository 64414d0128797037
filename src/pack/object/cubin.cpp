// NVIDIA documents neither these records nor the opcodes. They were read from nvcc's output with nvdisasm,
// and tests/pack/test_disassembly.py holds them to it.
#include <algorithm>

#include "pack/object/code_object.h"
#include "pack/object/elf_file.h"

namespace sennit::pack {
namespace {

constexpr unsigned kEntryPointFlag = 0x10;  // in st_other
constexpr unsigned kFirstWideSm = 70;       // from here on, every instruction is 16 bytes

constexpr unsigned kFirstFamilySm = 100;

// .nv.compat is a list of {format, attribute, 16-bit value}. In format 4 that many more bytes follow.
bool is_arch_specific(std::string_view compat) {
  constexpr uint8_t kSized = 4;
  constexpr uint8_t kArchSpecific = 9;
  for (size_t at = 0; at < compat.size();) {
    const auto value = load<uint16_t>(compat, at + 2);
    if (load<uint8_t>(compat, at + 1) == kArchSpecific) return (value & 0xff) != 0;
    at += 4 + (load<uint8_t>(compat, at) == kSized ? value : 0);
  }
  return false;
}

bool has_old_flags(const ElfFile& elf) {  // CUDA 12 and earlier, up to Hopper
  return elf.header().e_ident[EI_ABIVERSION] < 8;
}

unsigned sm_of(const ElfFile& elf) { return elf.header().e_flags >> (has_old_flags(elf) ? 0 : 8) & 0xff; }

// The targets that it may have been built for, the plainest first.
std::vector<ElfIdentity> identify(const ElfFile& elf, Features used) {
  const uint32_t flags = elf.header().e_flags;
  const ElfIdentity plain{Vendor::kNvidia, sm_of(elf)};
  const ElfIdentity specific{Vendor::kNvidia, plain.machine, 'a'};
  const ElfIdentity family{Vendor::kNvidia, plain.machine, 'f'};
  if (has_old_flags(elf)) return {(flags & 0x800) != 0 ? specific : plain};
  // CUDA 12 kept the `a` in the flags.
  if ((flags & 0x8) != 0 || is_arch_specific(elf.contents(".nv.compat"))) return {specific};
  if (plain.machine < kFirstFamilySm) return {plain};
  // Only ptxas's recorded command line names a family target. Without one, only the instructions can tell.
  for (const ElfIdentity& identity : {family, plain}) {
    if (elf.contents(".note.nv.tkinfo").find("-arch " + cuda_name(identity)) != std::string_view::npos)
      return {identity};
  }
  return (used & (kSetMaxNReg | kTcgen05)) != 0 ? std::vector{family} : std::vector{plain, family};
}

struct Instruction {
  uint64_t low;
  uint64_t high;

  // Bits 9 to 11 only say what kind the operands are.
  [[nodiscard]] unsigned opcode() const { return low & 0x1ff; }
};

Features features_of(const Instruction& instruction) {
  switch (instruction.opcode()) {
    case 0x1ae:  // LDGSTS
      return kCpAsync;
    case 0x03c:  // HMMA, whose input type is in bits 82 and 83
      return (instruction.high >> 18 & 3) == 1 ? kMmaBf16 : Features{};
    case 0x03e:  // F2FP, whose bit 90 packs to 8 bits or fewer, and whose bit 89 unpacks
      return (instruction.high >> 25 & 3) != 0 ? kFp8Convert : Features{};
    case 0x07a:  // QMMA
      return kMmaFp8;
    case 0x02d:  // PREEXIT
    case 0x02e:  // ACQBULK
      return kPdl;
    case 0x1b4:  // UTMALDG
    case 0x1b5:  // UTMASTG
    case 0x1b6:  // UTMAREDG
    case 0x1b8:  // UTMAPF
    case 0x1ba:  // UBLKCP
    case 0x1bb:  // UBLKRED
    case 0x1bc:  // UBLKPF
      return kTma;
    case 0x1c7:  // UCGABAR
      return kClusters;
    case 0x1c8:  // USETMAXREG
      return kSetMaxNReg;
    case 0x1f0:  // HGMMA
    case 0x1f1:  // IGMMA
    case 0x1f3:  // QGMMA
      return kWgmma;
    case 0x1ea:  // UTCHMMA, UTCQMMA
    case 0x1ed:  // STTM
    case 0x1ee:  // LDTM
      return kTcgen05;
    default:
      return 0;
  }
}

bool writes_memory(const Instruction& instruction) {
  switch (instruction.opcode()) {
    case 0x177:  // USTGR
    case 0x178:  // UREDGR
    case 0x17f:  // STG, 256 bits
    case 0x185:  // ST
    case 0x186:  // STG
    case 0x18a:  // ATOM
    case 0x18b:  // ATOM.CAS
    case 0x18e:  // RED
    case 0x193:  // SUATOM
    case 0x194:
    case 0x195:  // SUATOM.CAS
    case 0x196:
    case 0x19b:  // SUST.P
    case 0x19c:
    case 0x19d:  // SUST.D
    case 0x19e:
    case 0x19f:  // SURED
    case 0x1a0:
    case 0x1a2:  // ATOM, floating point
    case 0x1a3:  // ATOMG, floating point
    case 0x1a6:  // REDG, floating point
    case 0x1a8:  // ATOMG
    case 0x1a9:  // ATOMG.CAS
    case 0x1b5:  // UTMASTG
    case 0x1b6:  // UTMAREDG
    case 0x1ba:  // UBLKCP
    case 0x1bb:  // UBLKRED
      return true;
    default:
      return false;
  }
}

Behaviour scan(std::string_view code, bool calls_may_write) {
  constexpr unsigned kCallAbsolute = 0x143;
  constexpr unsigned kCallRelative = 0x144;
  constexpr unsigned kExit = 0x14d;
  constexpr unsigned kTrap = 0x15c;
  Behaviour seen;
  for (size_t at = 0; at < code.size(); at += sizeof(Instruction)) {
    const auto instruction = load<Instruction>(code, at);
    const unsigned opcode = instruction.opcode();
    const bool calls_out = calls_may_write && (opcode == kCallAbsolute || opcode == kCallRelative);
    seen.features |= features_of(instruction);
    seen.writes |= calls_out || writes_memory(instruction);
    seen.exits |= calls_out || opcode == kExit;
    seen.traps |= opcode == kTrap;
  }
  return seen;
}

bool is_entry(const ElfFile::Symbol& symbol) {
  return symbol.is_function() && (symbol.entry.st_other & kEntryPointFlag) != 0 &&
         symbol.section != SHN_UNDEF;
}

// A kernel's section holds the functions that it calls, unless they are linked separately. Printing a
// complaint is not work: it is what a kernel does when it was compiled for the wrong target.
bool is_separate_function(const ElfFile::Symbol& symbol) {
  if (!symbol.is_function() || is_entry(symbol)) return false;
  if (symbol.section == SHN_UNDEF) return symbol.name != "vprintf" && symbol.name != "__assertfail";
  return symbol.entry.st_value == 0;
}

}  // namespace

CodeObject read_cubin(ElfFile& elf) {
  CodeObject object;
  Features used = 0;
  const std::vector<ElfFile::Symbol> symbols = elf.symbols();
  const bool calls_may_write = std::ranges::any_of(symbols, is_separate_function);
  for (const ElfFile::Symbol& symbol : symbols) {
    if (!is_entry(symbol)) continue;
    const std::string_view code = elf.claim_code(elf.contents(elf.section(symbol.section)));
    object.entries.push_back({std::string(symbol.name), code.size(), std::nullopt});
    if (sm_of(elf) < kFirstWideSm) continue;
    used |= object.entries.back().behaviour.emplace(scan(code, calls_may_write)).features;
  }

  const std::vector<ElfIdentity> identities = identify(elf, used);
  object.target_name = cuda_name(identities.front());
  if (const Target* target = find_target(identities.front())) object.target = TargetId{target};
  if (identities.size() > 1) object.or_family = find_target(identities.back());
  return object;
}

}  // namespace sennit::pack
