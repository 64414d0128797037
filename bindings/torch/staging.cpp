#include "staging.h"

#include <algorithm>

namespace sennit::binding {
namespace {

constexpr int64_t kVectorBytes = 16;

int64_t element_bytes(const DLTensor& view) { return view.dtype.bits / 8; }

int64_t address(const DLTensor& view) { return reinterpret_cast<intptr_t>(view.data); }

bool is_empty(const DLTensor& view) { return std::ranges::count(shape_of(view), 0) > 0; }

// Whether one stride steps through all of the first `rank` dimensions.
bool flattens(const DLTensor& view, int rank) {
  std::optional<int64_t> expected;
  for (int d = rank - 1; d >= 0; --d) {
    if (view.shape[d] == 1) continue;
    if (expected && view.strides[d] != *expected) return false;
    expected = view.strides[d] * view.shape[d];
  }
  return true;
}

// Whether dimension `k` is contiguous in each line, and the lines are in order and apart.
bool has_lines(const DLTensor& view, int k) {
  if (view.ndim != 2) return true;  // no copy would be accepted either
  const int64_t length = view.shape[k];
  const int64_t alignment =
      view.device.device_type != kDLCPU && length % kVectorBytes == 0 ? kVectorBytes : 1;
  const int64_t stride = view.shape[1 - k] > 1 ? view.strides[1 - k] : length;
  return (length == 1 || view.strides[k] == 1) && stride >= length && stride % alignment == 0 &&
         address(view) % alignment == 0;
}

bool has_form(const Tensor& tensor, const DLTensor& view, Form form) {
  if (form == Form::kRows || form == Form::kColumns) return has_lines(view, form == Form::kRows ? 1 : 0);
  const bool vectors = form == Form::kVectors && view.device.device_type != kDLCPU;
  if (address(view) % (vectors ? kVectorBytes : element_bytes(view)) != 0) return false;
  if (form == Form::kStrided) return true;
  return form == Form::kMatrix ? flattens(view, view.ndim - 1) : tensor.is_contiguous();
}

Tensor empty_in_form(const DLTensor& view, Form form) {
  if (form != Form::kColumns) return empty(view.device, view.dtype, shape_of(view));
  return empty_column_major(view.device, view.dtype, shape_of(view).first(1), view.shape[1], 1);
}

// False only if each stride steps past all that the smaller ones reach.
bool may_overlap_itself(const DLTensor& view) {
  for (int d = 0; d < view.ndim; ++d) {
    int64_t reach = 0;
    for (int other = 0; other < view.ndim; ++other) {
      if (other != d && view.strides[other] <= view.strides[d]) {
        reach += view.strides[other] * (view.shape[other] - 1);
      }
    }
    if (view.shape[d] > 1 && view.strides[d] <= reach) return true;
  }
  return false;
}

// The bytes from a tensor's first to its last, leaving out steps that are multiples of `period`.
int64_t span(const DLTensor& view, std::optional<int64_t> period = {}) {
  int64_t bytes = element_bytes(view);
  for (int d = 0; d < view.ndim; ++d) {
    const int64_t step = view.strides[d] * element_bytes(view);
    if (!period || step % *period != 0) bytes += step * (view.shape[d] - 1);
  }
  return bytes;
}

// Whether, as with two column slices of one buffer, b always falls in the gaps that a stride of a leaves.
bool interleaves(const DLTensor& a, const DLTensor& b) {
  return std::ranges::any_of(strides_of(a), [&](int64_t stride) {
    const int64_t period = stride * element_bytes(a);
    if (period == 0) return false;
    const int64_t offset = (((address(b) - address(a)) % period) + period) % period;
    return span(a, period) <= offset && offset + span(b, period) <= period;
  });
}

bool may_overlap(const DLTensor& a, const DLTensor& b) {
  if (is_empty(a) || is_empty(b)) return false;
  if (address(a) + span(a) <= address(b) || address(b) + span(b) <= address(a)) return false;
  return !interleaves(a, b) && !interleaves(b, a);
}

}  // namespace

const DLTensor* Staging::add(const char* name, const OptionalTensor& tensor, Form form, bool written) {
  if (!tensor) return nullptr;
  Entry& entry = entries_.at(count_);
  entry = {name, &*tensor, view_of(name, *tensor, written, taken_), written};
  ++count_;
  if (!has_form(*tensor, entry.view, form) && !is_empty(entry.view)) {
    copies_.push_back({&entry, empty_in_form(entry.view, form)});
  }
  return &entry.view;
}

// The C ABI sees only the copy, so it cannot make these checks.
void Staging::refuse_overlaps(const Entry& staged) const {
  if (staged.written && may_overlap_itself(staged.view)) {
    fail(SENNIT_INVALID_VALUE, "{}: overlaps itself, with strides [{}] for shape [{}]", staged.name,
         fmt::join(strides_of(staged.view), ", "), fmt::join(shape_of(staged.view), ", "));
  }
  for (const Entry& other : std::span(entries_).first(count_)) {
    if (&other == &staged || !(staged.written || other.written)) continue;
    if (may_overlap(staged.view, other.view)) {
      fail(SENNIT_INVALID_VALUE, "{}: overlaps {}; an output must have memory of its own",
           staged.written ? staged.name : other.name, staged.written ? other.name : staged.name);
    }
  }
}

void Staging::stage() {
  for (const Copy& staged : copies_) refuse_overlaps(*staged.entry);
  for (const auto& [entry, dense] : copies_) {
    if (!entry->written) copy(*entry->tensor, dense);
    entry->view = view_of(entry->name, dense, true, taken_);
  }
}

}  // namespace sennit::binding
