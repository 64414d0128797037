#include <set>

#include "core/status.h"
#include "device/fake_driver.h"

namespace sennit::device::cuda {
namespace {

using CudaDevice = FakeDriverTest;

TEST_F(CudaDevice, DescribingItAllocatesNothing) {
  EXPECT_EQ(gpu_->properties().name, "Fake");
  EXPECT_EQ(gpu_->properties().target, "sm_90");
  gpu_->check();
  EXPECT_TRUE(memory_.empty());
}

TEST_F(CudaDevice, TheSmCountIsTheStreams) {
  Stream plain{1};
  Stream green{2, nullptr, 8};
  EXPECT_EQ(gpu_->sm_count(&plain), kSms);
  EXPECT_EQ(gpu_->sm_count(&green), 8);
}

TEST_F(CudaDevice, AStreamsStateIsZeroAndFollowsItsIdNotItsHandle) {
  Stream stream{1};
  auto* state = static_cast<unsigned char*>(gpu_->barrier_state(&stream).get());
  EXPECT_EQ(static_cast<size_t>(std::count(state, state + kBarrierStateBytes, 0)), kBarrierStateBytes);
  EXPECT_EQ(gpu_->barrier_state(&stream).get(), state);
  stream.id = 2;
  EXPECT_NE(gpu_->barrier_state(&stream).get(), state);
}

TEST_F(CudaDevice, EachCapturedLaunchHasAStateThatReturnsWithItsGraph) {
  Stream stream{1};
  const auto capture = [&](Graph& graph, std::set<void*>& states) {
    stream.capturing = &graph;
    for (int i = 0; i < 3; ++i) states.insert(gpu_->barrier_state(&stream).get());
    stream.capturing = nullptr;
  };
  Graph lasting;
  std::set<void*> kept{gpu_->barrier_state(&stream).get()};
  capture(lasting, kept);
  EXPECT_EQ(kept.size(), 4U);
  std::set<void*> passing;
  for (int i = 0; i < StatePool::kBatch; ++i) {
    Graph graph;
    capture(graph, passing);
  }
  passing.merge(kept);
  EXPECT_TRUE(kept.empty());
  EXPECT_EQ(std::ssize(passing), StatePool::kBatch);
}

TEST_F(CudaDevice, AStateThatTheGraphRefusesIsNotLost) {
  Graph graph;
  Stream stream{1, &graph};
  gpu_->barrier_state(&stream);
  driver_.cuMemAlloc = [](auto...) { return CUDA_ERROR_OUT_OF_MEMORY; };
  const auto retain =
      std::exchange(driver_.cuGraphRetainUserObject, [](auto...) { return CUDA_ERROR_UNKNOWN; });
  for (int i = 0; i < StatePool::kBatch; ++i)
    ASSERT_EQ(guarded([&] { gpu_->barrier_state(&stream); }), SENNIT_DEVICE_ERROR);
  EXPECT_TRUE(
      std::string(sennit_last_error()).starts_with("cuGraphRetainUserObject failed with CUDA_ERROR_FAKE"));
  driver_.cuGraphRetainUserObject = retain;
  EXPECT_NE(gpu_->barrier_state(&stream), nullptr);
}

TEST_F(CudaDevice, RunningOutOfMemoryIsAnErrorThatPasses) {
  Stream stream{1};
  const auto allocate = std::exchange(driver_.cuMemAlloc, [](auto...) { return CUDA_ERROR_OUT_OF_MEMORY; });
  EXPECT_EQ(guarded([&] { gpu_->barrier_state(&stream); }), SENNIT_OUT_OF_MEMORY);
  driver_.cuMemAlloc = allocate;
  EXPECT_NE(gpu_->barrier_state(&stream).get(), nullptr);
}

TEST_F(CudaDevice, ATimeoutIsReportedOnce) {
  uint32_t* flag = gpu_->timeout_flag();
  const auto check = [&] { return guarded([&] { gpu_->check(); }); };
  EXPECT_EQ(check(), SENNIT_OK);
  *flag = 1;
  EXPECT_EQ(check(), SENNIT_TIMEOUT);
  EXPECT_EQ(check(), SENNIT_OK);
  EXPECT_EQ(gpu_->timeout_flag(), flag);
}

}  // namespace
}  // namespace sennit::device::cuda
