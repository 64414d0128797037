// The one lookup, for the planner, the launch and `sennit explain` alike.
#pragma once

#include <optional>

#include "pack/table/table.h"

namespace sennit::pack {

// A row serves batch sizes from half its own to twice its own, so rows at powers of 4 serve them all.
inline constexpr int64_t kBatchReach = 2;

// Why `kernel` is not built for `target`, or nothing if it is.
std::string why_not_built(const KernelSpec& kernel, const Target& target);

// False where every kernel of the op is meant for other targets alone.
bool exists_for(const OpSpec& op, const Target& target);

struct Choice {
  size_t kernel;
  const Row* row;  // null: the heuristic chose
};

// Chooses among one op's kernels on one exact target. Within each layer of tables, rows for that target
// come first, then the family's own, then those of its other members. The heuristic comes last.
class Selector {
 public:
  // `absent` says for each kernel why it cannot run, or nothing. `tables` must outlive the selector.
  Selector(const Catalog& catalog, size_t op, const Target& target, std::vector<std::string> absent,
           const Tables& tables);
  // With every kernel that a build would give the target.
  Selector(const Catalog& catalog, size_t op, const Target& target, const Tables& tables);

  // Allocates nothing and takes no lock.
  [[nodiscard]] std::optional<Choice> choose(const Shape& shape, int sm_count) const;
  [[nodiscard]] std::optional<size_t> heuristic(const Shape& shape, int sm_count) const;

  // Why a kernel cannot compute a shape here, and why a row may not name it. Empty if nothing is against it.
  [[nodiscard]] std::string why_not_run(size_t kernel, const Shape& shape) const;
  [[nodiscard]] std::string why_not_tuned(size_t kernel, const Shape& shape, int sm_count) const;

  // Whether a row is for this family, op and shape, the batch size aside.
  [[nodiscard]] bool concerns(const Row& row, const Shape& shape) const;
  // Why such a row does not serve a call. Empty if it could.
  [[nodiscard]] std::string why_not_served(const Row& row, const Shape& shape, int sm_count) const;

 private:
  struct Entry {
    int64_t batch;
    const Row* row;
  };
  // The rows of one rank for one SM count and one shape but for its batch, by batch size.
  struct Series {
    uint64_t hash;
    int sm_count;
    Shape fixed;
    std::vector<Entry> entries;
  };

  [[nodiscard]] int64_t batch_of(const Shape& shape) const { return batch_ ? shape[*batch_] : 1; }
  [[nodiscard]] Shape without_batch(Shape shape) const;
  [[nodiscard]] bool may_replace(size_t kernel, size_t usual) const;
  [[nodiscard]] const Row* nearest(const Series& series, const Shape& shape, size_t usual) const;

  const OpSpec* spec_;
  size_t op_;
  const Target* target_;
  std::vector<std::string> absent_;
  std::optional<size_t> batch_;
  std::vector<Series> series_;  // by hash, then rank
};

}  // namespace sennit::pack
