#pragma once

#include "core/host_device.h"

namespace sennit {

// A matrix with any strides, in elements. A stride of zero repeats a value.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] SENNIT_INLINE T* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

}  // namespace sennit
