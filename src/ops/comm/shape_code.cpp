// Each size takes 7 bits a byte, the lowest first, with the top bit set on all its bytes but the last. No
// size is zero, so a zero ends the shape. A digest follows a zero and a one.
#include "ops/comm/shape_code.h"

#include <cstring>

#include "ops/comm/digest.h"

namespace sennit::comm {
namespace {

constexpr uint64_t kMore = 0x80;

}  // namespace

ShapeCode encode(Dims shape) {
  std::string bytes;
  for (uint64_t size : shape) {
    for (; size >= kMore; size /= kMore) bytes += static_cast<char>(size % kMore + kMore);
    bytes += static_cast<char>(size);
  }
  ShapeCode code{};
  if (bytes.size() <= sizeof code.bytes) {
    std::ranges::copy(bytes, code.bytes);
    return code;
  }
  code.bytes[1] = 1;
  const uint64_t whole = digest(bytes);
  std::memcpy(code.bytes + 2, &whole, sizeof whole);
  return code;
}

std::optional<std::vector<int64_t>> decode(const ShapeCode& code) {
  if (code.bytes[0] == 0 && code.bytes[1] != 0) return std::nullopt;
  std::vector<int64_t> shape;
  uint64_t size = 0;
  uint64_t place = 1;
  for (const uint8_t byte : code.bytes) {
    if (byte == 0) break;
    size += byte % kMore * place;
    place *= kMore;
    if (byte >= kMore) continue;
    shape.push_back(static_cast<int64_t>(std::exchange(size, 0)));
    place = 1;
  }
  return shape;
}

}  // namespace sennit::comm
