// What a code object says of its kernels. Read apart from src/pack/, so that each checks the other.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sennit::device::hip {

// A MessagePack value.
struct Value {
  uint64_t number = 0;
  std::string text;
  std::vector<Value> items;  // of a map, its keys and values in turn

  [[nodiscard]] const Value& operator[](const std::string& key) const;
};

struct Metadata {
  size_t file_bytes;
  unsigned machine;
  Value note;
};

// Like HIP, it is given no size and trusts the file's offsets.
Metadata read_metadata(const void* image);

}  // namespace sennit::device::hip
