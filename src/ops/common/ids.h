// Experts' ids, which come in two widths.
#pragma once

#include "core/host_device.h"

namespace sennit {

struct Ids {
  void* data;
  Type type;  // int32 or int64

  [[nodiscard]] SENNIT_INLINE int64_t at(int64_t i) const {
    return type == Type::kInt32 ? static_cast<const int32_t*>(data)[i] : static_cast<const int64_t*>(data)[i];
  }

  SENNIT_INLINE void set(int64_t i, int64_t id) const {
    if (type == Type::kInt32) static_cast<int32_t*>(data)[i] = static_cast<int32_t>(id);
    if (type == Type::kInt64) static_cast<int64_t*>(data)[i] = id;
  }
};

}  // namespace sennit
