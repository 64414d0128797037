// Lets a call take any strides and alignment, by standing a dense copy in for each tensor that the C
// ABI would refuse.
#pragma once

#include "declaration/declaration.h"
#include "runtime/tensors.h"

namespace sennit::binding {

// Owns the tensors of one call.
class Staging {
 public:
  explicit Staging(Types taken) : taken_(taken) { entries_.reserve(kMostTensors); }

  // Returns the view to pass. `replaced` is as in Field.
  const DLTensor* add(const char* name, Tensor tensor, Form form, bool written,
                      std::string_view replaced = {});
  void resize(const DLTensor* view, Dims sizes);

  [[nodiscard]] bool has_tensors() const { return !entries_.empty(); }
  // Where the first tensor lies.
  [[nodiscard]] DLDevice device() const { return entries_.at(0).view.device; }

  // If it throws, no output has been written.
  void run(Call& call);

 private:
  static constexpr size_t kMostTensors = 8 * kMostListEntries;  // so that no view ever moves

  struct Entry {
    const char* name;
    Tensor tensor;
    DLTensor view;
    Form form;
    bool written;
    std::string_view replaced;

    [[nodiscard]] bool replaces(const Entry& input) const;
  };

  Entry& entry_of(const DLTensor* view);
  void refuse_overlaps(const Entry& staged) const;

  Types taken_;
  std::vector<Entry> entries_;
};

}  // namespace sennit::binding
