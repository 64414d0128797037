#pragma once

#include <span>

#include "core/host_device.h"

namespace sennit::comm {

// Adds `bytes` of each term in order, in fp32, and rounds once. `out` may be one of the terms.
using SumFunction = void (*)(Type type, std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes);

void sum_plain(Type type, std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes);
void sum_avx2(Type type, std::span<const uint8_t* const> terms, uint8_t* out, size_t bytes);

}  // namespace sennit::comm
