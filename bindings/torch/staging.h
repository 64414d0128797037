// Lets a call take any strides and alignment, by standing a dense copy in for each tensor that the C
// ABI would refuse.
#pragma once

#include <array>
#include <vector>

#include "runtime.h"

namespace sennit::binding {

// What the C ABI takes without a copy.
enum class Form : uint8_t {
  kVectors,   // contiguous, and on a GPU aligned to 16 bytes
  kElements,  // contiguous
  kMatrix,    // any strides that flatten to one for rows and one for columns
  kStrided,   // any strides
  kRows,      // an FP8 operand whose rows are contiguous, and on a GPU aligned as TMA needs
  kColumns,   // the same of its columns
};

// The tensors of one call. They must outlive it.
class Staging {
 public:
  explicit Staging(Types taken = Types::kNumbers) : taken_(taken) {}  // NOLINT(*member-init)

  // Each returns the view to pass, or null for an absent tensor.
  const DLTensor* input(const char* name, const OptionalTensor& tensor, Form form = Form::kVectors) {
    return add(name, tensor, form, false);
  }
  const DLTensor* output(const char* name, const OptionalTensor& tensor, Form form = Form::kVectors) {
    return add(name, tensor, form, true);
  }

  // Calls `op`, which passes the views to the C ABI. If it throws, no output has been written.
  template <class Op>
  void run(const Op& op) {
    if (!copies_.empty()) stage();
    op();
    for (const Copy& staged : copies_) {
      if (staged.entry->written) copy(staged.dense, *staged.entry->tensor);
    }
  }

 private:
  struct Entry {
    const char* name;
    const Tensor* tensor;
    DLTensor view;
    bool written;
  };
  struct Copy {
    Entry* entry;
    Tensor dense;
  };

  const DLTensor* add(const char* name, const OptionalTensor& tensor, Form form, bool written);
  void refuse_overlaps(const Entry& staged) const;
  void stage();

  Types taken_;
  // The longest list of products is the largest call.
  std::array<Entry, 2 + 5 * SENNIT_FP8_MAX_PRODUCTS> entries_;  // NOLINT: the first count_ are set
  size_t count_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace sennit::binding
