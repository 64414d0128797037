#include "pack/object/code_object.h"

#include "core/status.h"
#include "pack/object/elf_file.h"

namespace sennit::pack {
namespace {

// Whatever includes CUB has its EmptyKernel, which CUB never launches, but asks the driver about.
bool is_cub_probe(std::string_view name) {
  return name.find("3cub") != std::string_view::npos && name.ends_with("11EmptyKernelIvEEvv");
}

bool defines_function(const ElfFile::Symbol& symbol) {
  return symbol.is_function() && symbol.section != SHN_UNDEF;
}

}  // namespace

std::string_view EntryPoint::why_hollow() const {
  if (!behaviour || is_cub_probe(name)) return {};
  if (behaviour->traps && !(behaviour->writes && behaviour->exits)) return "it only traps";
  return behaviour->writes ? "" : "it writes no memory";
}

CodeObject read_code_object(std::string_view bytes) {
  ElfFile elf(bytes);
  const unsigned machine = elf.header().e_machine;
  if (machine != EM_CUDA && machine != EM_AMDGPU) {
    fail(SENNIT_PACK_ERROR, "its ELF machine is {}, neither CUDA's ({}) nor AMDGPU's ({})", machine, EM_CUDA,
         EM_AMDGPU);
  }
  CodeObject object = machine == EM_CUDA ? read_cubin(elf) : read_hsaco(elf);
  std::ranges::sort(object.entries, {}, &EntryPoint::name);
  object.is_library = elf.header().e_type == ET_REL && std::ranges::any_of(elf.symbols(), defines_function);
  return object;
}

std::string_view object_extension(Vendor vendor) { return vendor == Vendor::kNvidia ? ".cubin" : ".hsaco"; }

bool has_object_extension(const fs::path& path) {
  return path.extension() == object_extension(Vendor::kNvidia) ||
         path.extension() == object_extension(Vendor::kAmd);
}

}  // namespace sennit::pack
