#include "device/state_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <deque>
#include <set>
#include <thread>

#include "device/device.h"

namespace sennit::device {
namespace {

// A stream is a flag that says whether it is busy, and an event points to the last that it was recorded on.
class StatePoolTest : public testing::Test, private StatePool::Gpu {
 protected:
  void use_up_the_lasting_states() {
    for (size_t i = 0; i < StatePool::kLastingStreams; ++i) pool_.for_stream(nullptr, ++ids_);
  }

  std::deque<std::vector<std::byte>> batches_;
  bool exhausted_ = false;
  uint64_t ids_ = 0;
  StatePool pool_{*this};

 private:
  std::byte* allocate_states(size_t bytes) override {
    if (exhausted_) throw std::bad_alloc();
    return batches_.emplace_back(bytes).data();
  }
  void overwrite(std::span<void* const> states, std::span<const std::byte> bytes) override {
    for (void* state : states) std::ranges::copy(bytes, static_cast<std::byte*>(state));
  }
  std::shared_ptr<void> make_event() override { return std::make_shared<bool*>(); }
  void record(void* event, void* stream) override {
    *static_cast<bool**>(event) = static_cast<bool*>(stream);
  }
  bool has_passed(void* event) override { return !**static_cast<bool**>(event); }
};

TEST_F(StatePoolTest, AStreamKeepsItsOwnState) {
  const auto first = pool_.for_stream(nullptr, 1);
  EXPECT_NE(pool_.for_stream(nullptr, 2), first);
  EXPECT_NE(pool_.for_graph(), first);
  EXPECT_EQ(pool_.for_stream(nullptr, 1), first);
}

TEST_F(StatePoolTest, StreamsThatComeAndGoNeedNoMoreMemory) {
  bool busy = false;
  for (int i = 0; i < 5000; ++i) pool_.for_stream(&busy, ++ids_);
  EXPECT_EQ(batches_.size(), 1U);
}

TEST_F(StatePoolTest, ABorrowedStatePassesOnOnlyWhenItsLastLaunchHasFinished) {
  use_up_the_lasting_states();
  bool first_is_busy = false;
  bool others_are_busy = true;
  const uint64_t first = ++ids_;
  void* state = pool_.for_stream(&first_is_busy, first).get();
  {
    const auto launching = pool_.for_stream(&first_is_busy, first);
    EXPECT_EQ(launching.get(), state);
    EXPECT_NE(pool_.for_stream(&others_are_busy, ++ids_).get(), state);
    first_is_busy = true;
  }
  EXPECT_NE(pool_.for_stream(&others_are_busy, ++ids_).get(), state);
  EXPECT_EQ(pool_.for_stream(&first_is_busy, first).get(), state);
  first_is_busy = false;
  EXPECT_EQ(pool_.for_stream(&others_are_busy, ++ids_).get(), state);
  EXPECT_NE(pool_.for_stream(&first_is_busy, first).get(), state);
}

TEST_F(StatePoolTest, WhateverAGraphLeavesInItsStateReachesNoOther) {
  std::set<std::pair<void*, uint64_t>> starts;
  for (int i = 0; i < 3 * StatePool::kBatch; ++i) {
    const auto state = pool_.for_graph();
    const std::span words(static_cast<uint64_t*>(state.get()), kBarrierStateBytes / sizeof(uint64_t));
    ASSERT_EQ(words[0] % kBarrierStateOrigin, 0U);
    ASSERT_TRUE(starts.emplace(state.get(), words[0]).second);
    ASSERT_EQ(std::ranges::count(words.subspan(1), 0), std::ssize(words) - 1);
    std::ranges::fill(words, 12345);
  }
  EXPECT_EQ(batches_.size(), 1U);
}

TEST_F(StatePoolTest, LiveStatesNeverOverlapAndEndedOnesAreReused) {
  std::vector<size_t> batches_after;
  for (int round = 0; round < 2; ++round) {
    std::vector<std::shared_ptr<void>> held;
    std::set<uintptr_t> starts;
    for (int i = 0; i < 2000; ++i)
      starts.insert(reinterpret_cast<uintptr_t>(held.emplace_back(pool_.for_graph()).get()));
    ASSERT_EQ(starts.size(), held.size());
    uintptr_t end = 0;
    for (const uintptr_t start : starts) {
      ASSERT_GE(start, end);
      end = start + kBarrierStateBytes;
    }
    batches_after.push_back(batches_.size());
  }
  EXPECT_GT(batches_after[0], 1U);
  EXPECT_EQ(batches_after[1], batches_after[0]);
}

TEST_F(StatePoolTest, RecoversFromAFailedAllocation) {
  exhausted_ = true;
  EXPECT_THROW(pool_.for_stream(nullptr, 1), std::bad_alloc);
  EXPECT_THROW(pool_.for_graph(), std::bad_alloc);
  exhausted_ = false;
  EXPECT_NE(pool_.for_stream(nullptr, 1), nullptr);
}

TEST_F(StatePoolTest, ThreadsNeverHoldOneStateAtOnce) {
  std::atomic<int> clashes = 0;
  const auto work = [&] {
    std::deque<std::shared_ptr<void>> held;
    const auto owners = [](const auto& lease) { return std::atomic_ref(*static_cast<int*>(lease.get())); };
    for (int i = 0; i < 5000; ++i) {
      clashes += owners(held.emplace_back(pool_.for_graph()))++;
      if (held.size() < 300) continue;
      --owners(held.front());
      held.pop_front();
    }
    for (const auto& lease : held) --owners(lease);
  };
  {
    const std::jthread threads[] = {std::jthread(work), std::jthread(work), std::jthread(work)};
  }
  EXPECT_EQ(clashes, 0);
}

}  // namespace
}  // namespace sennit::device
