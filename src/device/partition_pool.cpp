#include "device/partition_pool.h"

#include <numeric>

#include "core/host_device.h"
#include "core/status.h"

namespace sennit::device {
namespace {

void check_sizes(std::span<const int32_t> sizes) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] < 1 && sizes[i] != SENNIT_PARTITION_REST)
      fail(SENNIT_INVALID_VALUE, "sizes[{}]: expected at least 1, or the rest, got {}", i, sizes[i]);
  }
  if (const auto rests = std::ranges::count(sizes, SENNIT_PARTITION_REST); rests > 1)
    fail(SENNIT_INVALID_VALUE, "sizes: expected at most one to ask for the rest, got {}", rests);
}

}  // namespace

PartitionPool::PartitionPool(std::unique_ptr<Partitioner> partitioner, std::string units)
    : partitioner_(std::move(partitioner)),
      units_(std::move(units)),
      layout_(partitioner_->layout()),
      held_{.groups = std::vector<bool>(layout_.groups)} {}

std::vector<PartitionPool::Grant> PartitionPool::split(std::span<const int32_t> sizes) {
  check_sizes(sizes);
  // Smallest first and the rest last, so that the scattered SMs go to the largest.
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return static_cast<uint32_t>(sizes[i]); });

  const std::scoped_lock lock(mutex_);
  const int total = layout_.remainder_sms(0);
  const bool cuts_anew = free_sms(held_) == total;
  Holdings held = cuts_anew ? Holdings{.groups = std::vector<bool>(layout_.groups)} : held_;
  std::vector<Grant> grants(sizes.size());
  for (const size_t i : order) {
    const int left = free_sms(held);
    const bool rest = sizes[i] == SENNIT_PARTITION_REST;
    if (left < (rest ? 1 : sizes[i])) {
      fail(SENNIT_INVALID_VALUE,
           "sizes[{}]: asked for {}, but {} of the {} {} are free: earlier partitions hold {}, and the other "
           "sizes take {} in steps of {}",
           i, rest ? "the rest" : std::to_string(sizes[i]), left, total, units_, total - free_sms(held_),
           free_sms(held_) - left, layout_.group_sms);
    }
    if (cuts_anew) widen_remainder(rest ? left : sizes[i], held);
    const int largest = largest_piece(held);
    if (sizes[i] > largest) {
      fail(SENNIT_INVALID_VALUE,
           "sizes[{}]: asked for {}, but an earlier split left the {} free {} in two parts that the driver "
           "cannot join, of {} and {}. Release its partitions, and ask for all in one split",
           i, sizes[i], left, units_, largest, left - largest);
    }
    grants[i] = take(rest ? largest : sizes[i], held);
  }
  for (Grant& grant : grants) {
    grant.piece.cut = held.cut();
    void*& stream = streams_[grant.piece];
    if (stream == nullptr) stream = partitioner_->make_stream(grant.piece);
    grant.stream = stream;
  }
  held_ = std::move(held);
  return grants;
}

void PartitionPool::release(const Grant& grant) noexcept {
  const std::scoped_lock lock(mutex_);
  if (grant.piece.is_remainder()) held_.remainder = false;
  for (const int group : grant.piece.groups) held_.groups[group] = false;
}

int PartitionPool::available() {
  const std::scoped_lock lock(mutex_);
  return free_sms(held_);
}

int PartitionPool::free_sms(const Holdings& held) const {
  return held.free_groups() * layout_.group_sms + (held.remainder ? 0 : layout_.remainder_sms(held.cut()));
}

int PartitionPool::largest_piece(const Holdings& held) const {
  const int in_groups = held.free_groups() * layout_.group_sms;
  return std::max(in_groups, free_sms(held) - in_groups);
}

// Leaves groups out of a new cut, if `wanted` is to have them with the scattered SMs: where those complete it
// exactly, which spares whole groups for the others, or where it needs them. The last groups are free.
void PartitionPool::widen_remainder(int wanted, Holdings& held) const {
  if (held.remainder || layout_.scattered_sms == 0) return;
  const int in_groups = wanted - layout_.scattered_sms;
  if (in_groups > 0 && in_groups % layout_.group_sms == 0) {
    held.groups.resize(held.cut() - in_groups / layout_.group_sms);
  } else if (wanted > held.free_groups() * layout_.group_sms) {
    held.groups.resize(held.cut() - held.free_groups());
  }
}

PartitionPool::Grant PartitionPool::take(int wanted, Holdings& held) const {
  Grant grant;
  const int count = ceil_div(wanted, layout_.group_sms);
  const int remainder = layout_.remainder_sms(held.cut());
  const bool fits_exactly = !held.remainder && wanted == remainder && remainder > layout_.scattered_sms;
  if (fits_exactly || count > held.free_groups()) {
    held.remainder = true;
    grant.sm_count = remainder;
    grant.cluster_sm_count = remainder - layout_.scattered_sms;
    return grant;
  }
  for (int group = 0; std::ssize(grant.piece.groups) < count; ++group) {
    if (held.groups[group]) continue;
    held.groups[group] = true;
    grant.piece.groups.push_back(group);
  }
  grant.sm_count = grant.cluster_sm_count = count * layout_.group_sms;
  return grant;
}

}  // namespace sennit::device
