// The sizes and strides of a new tensor.
#pragma once

#include "declaration/call.h"

namespace sennit::binding {

// Calls put(dimension, stride) for each, the last first.
template <class Put>
void each_stride(const Output& output, const Put& put) {
  const TensorShape& shape = output.shape;
  size_t dense = shape.rank();
  if (output.column_padding > 0) {
    --dense;
    Size rows = 1;
    for (size_t d = 0; d < dense; ++d) rows = rows * shape[d];
    put(dense, groups_of(output.column_padding, rows) * output.column_padding);
  }
  Size stride = 1;
  while (dense-- > 0) {
    put(dense, stride);
    if (dense > 0) stride = stride * larger(shape[dense], 1);
  }
}

// Those of an output whose sizes are known. They reach the heap only at ranks that no model uses.
class Layout {
 public:
  explicit Layout(const Output& output)
      : rank_(output.shape.rank()), large_(rank_ > kInline ? 2 * rank_ : 0) {
    int64_t* data = large_.empty() ? small_.data() : large_.data();
    each_stride(output, [&](size_t d, Size stride) {
      data[d] = output.shape[d].value();
      data[rank_ + d] = stride.value();
    });
  }

  [[nodiscard]] Dims sizes() const { return {large_.empty() ? small_.data() : large_.data(), rank_}; }
  [[nodiscard]] Dims strides() const { return {sizes().data() + rank_, rank_}; }
  bool operator==(const Layout&) const = default;

 private:
  static constexpr size_t kInline = 6;

  size_t rank_;
  std::array<int64_t, 2 * kInline> small_{};
  std::vector<int64_t> large_;
};

inline Output workspace_of(size_t bytes) {
  return {.type = kUint8, .shape = {{}, {static_cast<int64_t>(bytes)}}};
}

}  // namespace sennit::binding
