#include "pack/table/selector.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "pack/table/shape.h"

namespace sennit::pack {
namespace {

bool is_meant_for(const KernelSpec& kernel, const Target& target) {
  return kernel.targets.empty() || std::ranges::any_of(kernel.targets, [&](const std::string& name) {
           if (name == "nvidia" || name == "amd")
             return (name == "amd") == (target.elf.vendor == Vendor::kAmd);
           return parse_target(name).target == &target;
         });
}

std::vector<std::string> not_built(const OpSpec& op, const Target& target) {
  std::vector<std::string> reasons;
  reasons.reserve(op.kernels.size());
  for (const KernelSpec& kernel : op.kernels) reasons.push_back(why_not_built(kernel, target));
  return reasons;
}

uint64_t hash_of(const Shape& shape, int sm_count) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  auto hash = static_cast<uint64_t>(sm_count);
  for (const int64_t value : shape) hash = (hash + static_cast<uint64_t>(value)) * kOddMultiplier;
  return hash;
}

// Lower wins. A family is named by its first member in the table of targets.
int rank_of(const Row& row, const Target& target, const Tables& tables) {
  const std::span<const Target> all = all_targets();
  const auto kinship = row.key.target == &target ? 0 : row.key.target - all.data() + 1;
  return tables.files[row.file].layer * static_cast<int>(all.size() + 1) + static_cast<int>(kinship);
}

bool in_reach(int64_t row, int64_t call) { return row <= call * kBatchReach && call <= row * kBatchReach; }

}  // namespace

std::string why_not_built(const KernelSpec& kernel, const Target& target) {
  std::vector<std::string> missing;
  for (const std::string& need : kernel.features) {
    if ((parse_features({&need, 1}) & target.features) == 0) missing.push_back(need);
  }
  if (!is_meant_for(kernel, target)) return fmt::format("is only for {}", fmt::join(kernel.targets, ", "));
  if (!missing.empty()) return fmt::format("needs {}, which {} lacks", fmt::join(missing, ", "), target.name);
  if (kernel.shared_bytes > target.shared_bytes) {
    return fmt::format("needs {} bytes of shared memory, and {} has {}", kernel.shared_bytes, target.name,
                       target.shared_bytes);
  }
  return {};
}

bool exists_for(const OpSpec& op, const Target& target) {
  return std::ranges::any_of(op.kernels,
                             [&](const KernelSpec& kernel) { return is_meant_for(kernel, target); });
}

Selector::Selector(const Catalog& catalog, size_t op, const Target& target, const Tables& tables)
    : Selector(catalog, op, target, not_built(catalog.at(op), target), tables) {}

Selector::Selector(const Catalog& catalog, size_t op, const Target& target, std::vector<std::string> absent,
                   const Tables& tables)
    : spec_(&catalog.at(op)), op_(op), target_(&target), absent_(std::move(absent)) {
  if (!spec_->dimensions.empty() && spec_->dimensions.back().batch) batch_ = spec_->dimensions.size() - 1;
  std::map<std::tuple<uint64_t, int, int, Shape>, std::vector<Entry>> sorted;
  for (const Row& row : tables.rows) {
    const RowKey& key = row.key;
    if (key.op != op || !key.target->same_family(target)) continue;
    if (!why_not_tuned(row.kernel, key.shape, key.sm_count).empty()) continue;
    const Shape fixed = without_batch(key.shape);
    sorted[{hash_of(fixed, key.sm_count), rank_of(row, target, tables), key.sm_count, fixed}].push_back(
        {batch_of(key.shape), &row});
  }
  for (auto& [key, entries] : sorted) {
    std::ranges::sort(entries, {}, &Entry::batch);
    const auto& [hash, rank, sm_count, fixed] = key;
    series_.push_back({hash, sm_count, fixed, std::move(entries)});
  }
}

Shape Selector::without_batch(Shape shape) const {
  if (batch_) shape[*batch_] = 0;
  shape.back() = 0;
  return shape;
}

std::optional<size_t> Selector::heuristic(const Shape& shape, int sm_count) const {
  for (size_t i = 0; i < spec_->kernels.size(); ++i) {
    const KernelSpec& kernel = spec_->kernels[i];
    if (kernel.suits == nullptr || !absent_[i].empty()) continue;
    if (accepts(kernel, shape) && kernel.suits(shape, sm_count)) return i;
  }
  return std::nullopt;
}

bool Selector::may_replace(size_t kernel, size_t usual) const {
  const std::string& order = spec_->kernels[usual].order;
  return order.empty() || spec_->kernels[kernel].order == order;
}

// Walks outwards from the call's batch size, nearest by ratio first, and the larger on a tie.
const Row* Selector::nearest(const Series& series, const Shape& shape, size_t usual) const {
  const int64_t batch = batch_of(shape);
  auto above = std::ranges::lower_bound(series.entries, batch, {}, &Entry::batch);
  auto below = std::make_reverse_iterator(above);
  while (true) {
    const bool has_above = above != series.entries.end() && in_reach(above->batch, batch);
    const bool has_below = below != series.entries.rend() && in_reach(below->batch, batch);
    if (!has_above && !has_below) return nullptr;
    const bool go_up = has_above && (!has_below || above->batch * below->batch <= batch * batch);
    const Row* row = go_up ? (above++)->row : (below++)->row;
    if (accepts(spec_->kernels[row->kernel], shape) && may_replace(row->kernel, usual)) return row;
  }
}

std::optional<Choice> Selector::choose(const Shape& shape, int sm_count) const {
  const std::optional<size_t> usual = heuristic(shape, sm_count);
  if (!usual) return std::nullopt;
  const Shape fixed = without_batch(shape);
  const uint64_t hash = hash_of(fixed, sm_count);
  for (auto series = std::ranges::lower_bound(series_, hash, {}, &Series::hash);
       series != series_.end() && series->hash == hash; ++series) {
    if (series->sm_count != sm_count || series->fixed != fixed) continue;
    if (const Row* row = nearest(*series, shape, *usual)) return Choice{row->kernel, row};
  }
  return Choice{*usual, nullptr};
}

std::string Selector::why_not_run(size_t kernel, const Shape& shape) const {
  const KernelSpec& spec = spec_->kernels.at(kernel);
  if (!absent_[kernel].empty()) return spec.name + " " + absent_[kernel];
  if (!accepts(spec, shape)) return spec.name + " cannot compute " + format_shape(*spec_, shape);
  return {};
}

std::string Selector::why_not_tuned(size_t kernel, const Shape& shape, int sm_count) const {
  if (std::string reason = why_not_run(kernel, shape); !reason.empty()) return reason;
  const std::optional<size_t> usual = heuristic(shape, sm_count);
  if (!usual || may_replace(kernel, *usual)) return {};
  return fmt::format("{} has another reduction order than {}, and a row must not change the bits",
                     spec_->kernels[kernel].name, spec_->kernels[*usual].name);
}

bool Selector::concerns(const Row& row, const Shape& shape) const {
  return row.key.op == op_ && row.key.target->same_family(*target_) &&
         without_batch(row.key.shape) == without_batch(shape);
}

std::string Selector::why_not_served(const Row& row, const Shape& shape, int sm_count) const {
  if (row.key.sm_count != sm_count)
    return fmt::format("tuned for {} SMs, not {}", row.key.sm_count, sm_count);
  if (!in_reach(batch_of(row.key.shape), batch_of(shape))) {
    return fmt::format("tuned for {}={}, more than a factor of {} away", spec_->dimensions.back().name,
                       batch_of(row.key.shape), kBatchReach);
  }
  const std::string reason = why_not_tuned(row.kernel, row.key.shape, sm_count);
  return reason.empty() ? why_not_tuned(row.kernel, shape, sm_count) : reason;
}

}  // namespace sennit::pack
