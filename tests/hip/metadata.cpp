#include "metadata.h"

#include <elf.h>

#include <cstring>

#include "machine.h"

namespace sennit::device::hip {
namespace {

using Cursor = const uint8_t*;

uint64_t big_endian(Cursor& at, int bytes) {
  uint64_t number = 0;
  while (bytes-- > 0) number = number << 8 | *at++;
  return number;
}

Value read_value(Cursor& at) {
  Value value;
  const auto text = [&](uint64_t size) {
    value.text.assign(at, at + size);
    at += size;
  };
  const auto items = [&](uint64_t count) {
    while (count-- > 0) value.items.push_back(read_value(at));
  };
  switch (const int tag = *at++; tag) {
    case 0x00 ... 0x7f:
      value.number = tag;
      break;
    case 0x80 ... 0x8f:
      items(2 * (tag - 0x80));
      break;
    case 0x90 ... 0x9f:
      items(tag - 0x90);
      break;
    case 0xa0 ... 0xbf:
      text(tag - 0xa0);
      break;
    case 0xc2 ... 0xc3:
      value.number = tag - 0xc2;
      break;
    case 0xcc ... 0xcf:
      value.number = big_endian(at, 1 << (tag - 0xcc));
      break;
    case 0xd9 ... 0xdb:
      text(big_endian(at, 1 << (tag - 0xd9)));
      break;
    case 0xdc ... 0xdd:
      items(big_endian(at, 2 << (tag - 0xdc)));
      break;
    case 0xde ... 0xdf:
      items(2 * big_endian(at, 2 << (tag - 0xde)));
      break;
    default:
      require(false, "the metadata has a value of an unknown kind", kInvalidImage);
  }
  return value;
}

template <class T>
T read_at(Cursor at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

}  // namespace

const Value& Value::operator[](const std::string& key) const {
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i].text == key) return items[i + 1];
  }
  throw Refusal{kInvalidImage, "the metadata lacks " + key};
}

Metadata read_metadata(const void* image) {
  constexpr unsigned kMetadataNote = 32;
  const auto* file = static_cast<Cursor>(image);
  require(std::memcmp(file, ELFMAG, SELFMAG) == 0, "not an ELF file", kInvalidImage);
  const auto header = read_at<Elf64_Ehdr>(file);
  require(header.e_machine == EM_AMDGPU && header.e_type == ET_DYN, "not a linked code object",
          kInvalidImage);
  const size_t file_bytes = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;
  const auto padded = [](uint32_t size) { return (size + 3) / 4 * 4; };
  for (int i = 0; i < header.e_phnum; ++i) {
    const auto segment = read_at<Elf64_Phdr>(file + header.e_phoff + i * header.e_phentsize);
    Cursor at = file + segment.p_offset;
    while (segment.p_type == PT_NOTE && at < file + segment.p_offset + segment.p_filesz) {
      const auto note = read_at<Elf64_Nhdr>(at);
      at += sizeof note + padded(note.n_namesz);
      if (note.n_type == kMetadataNote) return {file_bytes, header.e_flags & 0xff, read_value(at)};
      at += padded(note.n_descsz);
    }
  }
  throw Refusal{kInvalidImage, "the code object has no metadata"};
}

}  // namespace sennit::device::hip
