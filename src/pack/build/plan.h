// What a build would compile for each target, and what becomes of every tuned row.
#pragma once

#include "pack/table/table.h"

namespace sennit::pack {

struct PlannedKernel {
  const KernelSpec* spec;
  size_t rows = 0;  // that pick it. With none and no rule, it is there for `sennit tune` to try.
};

// One run of the compiler, which gives one code object.
struct Job {
  std::string source;
  std::vector<std::string> defines;
  std::vector<PlannedKernel> kernels;
};

struct Skip {
  std::string name;  // of a kernel, or of an op that is for other targets
  std::string reason;
};

struct RowOutcome {
  enum class Kind { kPicked, kOverridden, kSkipped };
  const Row* row;
  Kind kind;
  const KernelSpec* runs;  // for the row's own shape; null if nothing does
  std::string reason;
};

struct TargetPlan {
  TargetId target;
  std::vector<size_t> ops{};
  std::vector<Job> jobs{};
  std::vector<Skip> skips{};
  std::vector<RowOutcome> rows{};  // one for each row of the target's family
};

struct Plan {
  std::vector<TargetPlan> targets;
  std::vector<std::string> problems;  // any of them stops a build
};

// The plan points into `catalog` and `tables`.
Plan make_plan(const Catalog& catalog, std::span<const TargetId> targets, const Tables& tables);

}  // namespace sennit::pack
