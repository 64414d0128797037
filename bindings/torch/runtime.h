// What every op needs of PyTorch: the dispatcher's stack, memory, streams and errors.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sennit/sennit.hpp>

// PyTorch 2.11. Set after fmt is included, because PyTorch's copy of fmt refuses to compile under it.
#define TORCH_TARGET_VERSION 0x020b000000000000
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace sennit::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Dims = std::span<const int64_t>;

inline constexpr DLDataType kBytes{kDLUInt, 8, 1};
inline constexpr int64_t kScaleBlock = 128;
inline constexpr int64_t kScalePadding = 4;  // TMA needs a stride that is a multiple of 16 bytes

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class... Args>
[[noreturn]] void fail(sennit_status status, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(status, fmt::format(format, std::forward<Args>(args)...));
}

// An op's arguments, taken in the schema's order, and then its results. Taking a tensor takes its
// ownership, so an op takes every argument before it does anything that may throw.
class Stack {
 public:
  explicit Stack(StableIValue* values) : arguments_(values), results_(values) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*arguments_++);
  }

  template <class... T>
  void give(const T&... results) {
    ((*results_++ = torch::stable::detail::from(results)), ...);
  }

 private:
  StableIValue* arguments_;
  StableIValue* results_;
};

// `op` as the dispatcher calls it. Only an exception's text reaches Python, so the status ends it.
template <void (*op)(Stack&)>
void boxed(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    Stack stack(values);
    op(stack);
  } catch (const Error& error) {
    throw std::runtime_error(fmt::format("{} (Sennit status {})", error.what(), error.status()));
  }
}

// Whether PyTorch's packed and quantised types are taken too, by an op that only moves their bytes.
enum class Types : uint8_t { kNumbers, kAny };

// `type` is a number that aoti_torch_dtype_*() gives.
DLDataType dlpack_type(const char* name, int32_t type, Types taken = Types::kNumbers);

// `tensor` as the C ABI takes it. The view borrows its sizes and strides.
DLTensor view_of(const char* name, const Tensor& tensor, bool written = false, Types taken = Types::kNumbers);

inline DLTensor required_view(const char* name, const OptionalTensor& tensor) {
  return tensor ? view_of(name, *tensor) : view_of(name, Tensor());
}

inline Dims shape_of(const DLTensor& view) { return {view.shape, static_cast<size_t>(view.ndim)}; }

inline Dims strides_of(const DLTensor& view) { return {view.strides, static_cast<size_t>(view.ndim)}; }

// A view of a zero tensor, or of a storage that was resized to nothing, has its offset for an address.
inline bool lacks_memory(const DLTensor& view, int64_t storage_offset) {
  return reinterpret_cast<intptr_t>(view.data) == storage_offset * (view.dtype.bits / 8) &&
         std::ranges::count(shape_of(view), 0) == 0;
}

int32_t narrow(const char* name, int64_t value);

// The sizes and strides of a new tensor. They reach the heap only at ranks that no model uses.
class Layout {
 public:
  // Of shape [leading..., trailing...].
  static Layout dense(Dims leading, std::initializer_list<int64_t> trailing);
  // Of shape [leading..., columns], with the leading dimensions as one column that is padded to a multiple
  // of `padding`.
  static Layout column_major(Dims leading, int64_t columns, int64_t padding);

  [[nodiscard]] Dims sizes() const { return {large_.empty() ? small_.data() : large_.data(), rank_}; }
  [[nodiscard]] Dims strides() const { return {sizes().data() + rank_, rank_}; }
  bool operator==(const Layout&) const = default;

 private:
  static constexpr size_t kInline = 6;

  explicit Layout(size_t rank);
  int64_t* data() { return large_.empty() ? small_.data() : large_.data(); }

  size_t rank_;
  std::array<int64_t, 2 * kInline> small_{};
  std::vector<int64_t> large_;
};

// An uninitialised tensor from PyTorch's allocator.
Tensor empty(DLDevice device, DLDataType type, const Layout& layout);

inline Tensor empty(DLDevice device, DLDataType type, Dims leading,
                    std::initializer_list<int64_t> trailing = {}) {
  return empty(device, type, Layout::dense(leading, trailing));
}

inline Tensor empty_column_major(DLDevice device, DLDataType type, Dims leading, int64_t columns,
                                 int64_t padding) {
  return empty(device, type, Layout::column_major(leading, columns, padding));
}

// Gives `args` a workspace, and returns its owner. Each call has its own: the allocator orders its reuse
// on the stream, and a graph keeps it.
template <class Args>
OptionalTensor attach_workspace(DLDevice device, size_t bytes, Args& args) {
  if (bytes == 0) return std::nullopt;
  Tensor workspace = empty(device, kBytes, {}, {static_cast<int64_t>(bytes)});
  args.workspace = workspace.mutable_data_ptr();
  args.workspace_bytes = bytes;
  return workspace;
}

// `tensor`'s strides with other sizes, which its storage must have room for.
Tensor resized_view(const char* name, const Tensor& tensor, Dims sizes);

void copy(const Tensor& from, const Tensor& to);

// Makes a device current for its lifetime, and gives what the C ABI takes as its stream.
class DeviceScope {
 public:
  explicit DeviceScope(DLDevice device);

  [[nodiscard]] void* stream() { return cpu_stream_.struct_size == 0 ? gpu_stream_ : &cpu_stream_; }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  void* gpu_stream_ = nullptr;
  sennit_cpu_stream cpu_stream_{};
};

}  // namespace sennit::binding
