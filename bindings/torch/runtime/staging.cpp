#include "runtime/staging.h"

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

// Whether the last two dimensions are lines that are contiguous, in order and apart.
bool has_lines(const DLTensor& view, Form form) {
  if (view.ndim < 2) return true;  // no copy would be accepted either
  const int k = view.ndim - (form == Form::kRows ? 1 : 2);
  const int lines = view.ndim - (form == Form::kRows ? 2 : 1);
  const int64_t length = view.shape[k];
  const int64_t alignment =
      view.device.device_type != kDLCPU && length % kVectorBytes == 0 ? kVectorBytes : 1;
  for (int d = 0; d < view.ndim; ++d) {
    if (view.shape[d] == 1) continue;
    const int64_t stride = view.strides[d];
    if (d == k ? stride != 1 : stride % alignment != 0 || (d == lines && stride < length)) return false;
  }
  return address(view) % alignment == 0;
}

bool has_form(const Tensor& tensor, const DLTensor& view, Form form) {
  if (form == Form::kAsItIs || is_empty(view)) return true;
  if (form == Form::kRows || form == Form::kColumns) return has_lines(view, form);
  const bool vectors = form == Form::kVectors && view.device.device_type != kDLCPU;
  if (address(view) % (vectors ? kVectorBytes : element_bytes(view)) != 0) return false;
  if (form == Form::kStrided) return true;
  return form == Form::kMatrix ? flattens(view, view.ndim - 1) : tensor.is_contiguous();
}

Tensor empty_in_form(const DLTensor& view, Form form) {
  return allocate(view.device, {view.dtype, Sizes(shape_of(view)), form == Form::kColumns ? 1 : 0});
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

bool has_same_elements(const DLTensor& a, const DLTensor& b) {
  if (a.data != b.data || !std::ranges::equal(shape_of(a), shape_of(b))) return false;
  for (int d = 0; d < a.ndim; ++d) {
    if (a.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

}  // namespace

bool Staging::Entry::replaces(const Entry& input) const {
  return replaced == input.name && has_same_elements(view, input.view);
}

const DLTensor* Staging::add(const char* name, Tensor tensor, Form form, bool written,
                             std::string_view replaced) {
  if (entries_.size() == kMostTensors) fail(SENNIT_INTERNAL_ERROR, "{}: is one tensor too many", name);
  const DLTensor view = view_of(name, tensor, written, taken_);
  return &entries_.emplace_back(name, std::move(tensor), view, form, written, replaced).view;
}

Staging::Entry& Staging::entry_of(const DLTensor* view) {
  return *std::ranges::find(entries_, view, [](const Entry& each) { return &each.view; });
}

void Staging::resize(const DLTensor* view, Dims sizes) {
  Entry& entry = entry_of(view);
  entry.tensor = resized_view(entry.name, entry.tensor, sizes);
  entry.view = view_of(entry.name, entry.tensor, entry.written, taken_);
}

// The C ABI sees only the copy, so it cannot make these checks.
void Staging::refuse_overlaps(const Entry& staged) const {
  if (staged.written && may_overlap_itself(staged.view)) {
    fail(SENNIT_INVALID_VALUE, "{}: overlaps itself, with strides [{}] for shape [{}]", staged.name,
         fmt::join(strides_of(staged.view), ", "), fmt::join(shape_of(staged.view), ", "));
  }
  for (const Entry& other : entries_) {
    if (&other == &staged || !(staged.written || other.written)) continue;
    if (staged.replaces(other) || other.replaces(staged)) continue;  // each gets a copy of its own
    if (may_overlap(staged.view, other.view)) {
      fail(SENNIT_INVALID_VALUE, "{}: overlaps {}; an output must have memory of its own",
           staged.written ? staged.name : other.name, staged.written ? other.name : staged.name);
    }
  }
}

void Staging::run(Call& call) {
  std::vector<std::pair<Entry*, Tensor>> copies;
  for (Entry& entry : entries_) {
    if (has_form(entry.tensor, entry.view, entry.form)) continue;
    if (!is_empty(entry.view)) refuse_overlaps(entry);
    copies.emplace_back(&entry, empty_in_form(entry.view, entry.form));
  }
  for (const auto& [entry, dense] : copies) {
    if (!entry->written) copy(entry->tensor, dense);
    entry->view = view_of(entry->name, dense, true, taken_);
  }
  check(call.run());
  for (const auto& [entry, dense] : copies) {
    if (entry->written) copy(dense, entry->tensor);
  }
}

}  // namespace sennit::binding
