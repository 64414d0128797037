#pragma once

#include <cstdint>

namespace sennit::mhc {

// The calls of mhc.h.
enum class Op : uint8_t { kPostPre, kPre, kExpandPre, kPost, kHead };

}  // namespace sennit::mhc
