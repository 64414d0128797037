// The arguments by which a collective divides a dimension among the ranks.
#pragma once

#include "declaration/declaration.h"
#include "ops/comm/shapes.h"

namespace sennit::binding {

struct DivisionArguments {
  static constexpr int32_t kInOutForm = INT32_MIN;

  Integers sizes;
  int32_t world_size = kInOutForm;  // no upper bound: the route through torch.distributed asks for shapes too
  int32_t rank = 0;

  // `revision` is the one with which the op has gained `sizes`.
  void declare_sizes(auto& op, int revision) { op.input("sizes", sizes).symbolic().since(revision); }
  void declare(auto& op, int revision) {
    declare_sizes(op, revision);
    op.selector("world_size", world_size);
    op.selector("rank", rank).since(revision);
  }

  // None in the `_out` form, which leaves the check to the communicator.
  [[nodiscard]] std::optional<comm::Division> read(Outputs& outputs) const {
    if (world_size == kInOutForm) return std::nullopt;
    return comm::Division(rank, world_size, outputs.sizes(sizes));
  }

  // As C takes them. An empty list is not None.
  [[nodiscard]] const int64_t* data() const {
    static constexpr int64_t kNoEntry = 0;
    return !sizes ? nullptr : sizes->empty() ? &kNoEntry : sizes->data();
  }
  [[nodiscard]] size_t count() const { return sizes ? sizes->size() : 0; }
};

}  // namespace sennit::binding
