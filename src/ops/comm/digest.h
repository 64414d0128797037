#pragma once

#include <cstdint>
#include <string_view>

namespace sennit::comm {

// FNV-1a, for what ranks compare: std::hash need not agree between two builds.
inline uint64_t digest(std::string_view text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace sennit::comm
