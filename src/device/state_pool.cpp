#include "device/state_pool.h"

#include <algorithm>
#include <array>

#include "core/status.h"

namespace sennit::device {

std::shared_ptr<void> StatePool::for_stream(void* stream, uint64_t id) {
  std::unique_lock lock(mutex_);
  auto found = lasting_.find(id);
  if (found == lasting_.end() && lasting_.size() < kLastingStreams)
    found = lasting_.emplace(id, take()).first;
  if (found != lasting_.end()) return {std::shared_ptr<void>(), found->second};
  Loan& loan = loan_for(id);
  ++loan.launching;
  lock.unlock();
  return {loan.state, [this, &loan, stream](void*) { end_launch(loan, stream); }};
}

StatePool::Loan& StatePool::loan_for(uint64_t id) {
  auto found = std::ranges::find(loans_, id, &Loan::stream);
  if (found == loans_.end()) {
    found = std::ranges::find_if(loans_, [this](const Loan& loan) {
      return loan.launching == 0 && gpu_.has_passed(loan.last_launch.get());
    });
  }
  if (found == loans_.end()) {
    std::shared_ptr<void> event = gpu_.make_event();
    return loans_.emplace_back(Loan{.state = take(), .last_launch = std::move(event), .stream = id});
  }
  found->stream = id;
  loans_.splice(loans_.end(), loans_, found);
  return *found;
}

// If the end of a launch cannot be marked, its state stays with that stream.
void StatePool::end_launch(Loan& loan, void* stream) noexcept {
  const std::scoped_lock lock(mutex_);
  try {
    gpu_.record(loan.last_launch.get(), stream);
    --loan.launching;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

std::shared_ptr<void> StatePool::for_graph() {
  const std::scoped_lock lock(mutex_);
  return {take(), [this](void* state) {
            const std::scoped_lock returning(returned_mutex_);
            returned_.push_back(state);
          }};
}

void* StatePool::take() {
  if (clean_.empty()) refill();
  void* state = clean_.back();
  clean_.pop_back();
  return state;
}

// A graph's state may be anything, since two instances of the graph may have run on it at once.
void StatePool::refill() {
  std::vector<void*> states;
  states.reserve(made_ + kBatch);  // so that returning a state cannot fail
  {
    const std::scoped_lock returning(returned_mutex_);
    states.swap(returned_);
  }
  if (states.empty()) {
    std::byte* batch = gpu_.allocate_states(kBatch * kBarrierStateBytes);
    for (int i = 0; i < kBatch; ++i) states.push_back(batch + i * kBarrierStateBytes);
    made_ += kBatch;
  } else {
    const std::array<uint64_t, kBarrierStateBytes / sizeof(uint64_t)> fresh{++renewals_ *
                                                                            kBarrierStateOrigin};
    gpu_.overwrite(states, std::as_bytes(std::span(fresh)));
  }
  clean_ = std::move(states);
}

}  // namespace sennit::device
