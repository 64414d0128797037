// Division by a number that is known ahead. A GPU's own takes a tenth of a microsecond, and 20 instructions.
#pragma once

#include "core/host_device.h"

namespace sennit {

struct Divisor {
  uint32_t value;
  uint32_t inverse;

  // Nothing may be divided by one of 0.
  SENNIT_INLINE static constexpr Divisor of(uint32_t value) {
    return {value, value == 0 ? 0 : UINT32_MAX / value};
  }

  // The estimate is at most 1 too low, for any number.
  [[nodiscard]] SENNIT_INLINE constexpr uint32_t into(uint32_t number) const {
    const auto estimate = static_cast<uint32_t>(uint64_t{number} * inverse >> 32U);
    return number - estimate * value >= value ? estimate + 1 : estimate;
  }
};

}  // namespace sennit
