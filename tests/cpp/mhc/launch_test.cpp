// What a GPU call asks of the driver.
#include "ops/mhc/launch.h"

#include <sennit/mhc.h>

#include "device/fake_driver.h"
#include "ops/mhc/kernels.h"
#include "ops/mhc/sm90_params.h"

namespace sennit::mhc {
namespace {

class MhcLaunch : public device::cuda::FakeDriverTest {
 protected:
  void launch_kernel(const pack::KernelSpec& kernel, Stream& stream, int tokens, int hidden) {
    Params params{};
    params.tokens = tokens;
    params.hidden = hidden;
    params.streams = 4;
    launch(*gpu_, {&kernel, nullptr}, params,
           {.stream = &stream, .sm_count = gpu_->sm_count(&stream), .workspace = nullptr});
  }

  sm90::Arguments launch_boundary(Stream& stream, int tokens, int hidden) {
    sm90::Arguments arguments{};
    on_launch_ = [&](const void* given) { arguments = *static_cast<const sm90::Arguments*>(given); };
    launch_kernel(post_pre_.kernels.front(), stream, tokens, hidden);
    on_launch_ = nullptr;
    return arguments;
  }

  pack::OpSpec post_pre_ = describe(Op::kMhcPostPre);
};

TEST_F(MhcLaunch, TheTunedCallIsOneProgrammaticLaunchAndNoMemset) {
  Stream stream{1};
  launch_boundary(stream, 1, 4096);  // the first call zeroes the pool, on the library's own stream
  launches_.clear();
  memsets_ = 0;
  for (const int tokens : {1, 64, 4096, SENNIT_MHC_MAX_TOKENS}) launch_boundary(stream, tokens, 7168);
  EXPECT_EQ(memsets_, 0);
  ASSERT_EQ(launches_.size(), 4U);
  for (const Launched& launched : launches_) {
    EXPECT_TRUE(launched.programmatic);
    EXPECT_EQ(launched.stream, &stream);
  }
}

TEST_F(MhcLaunch, NoArgumentTellsTwoCallsApart) {
  Stream stream{1};
  const sm90::Arguments first = launch_boundary(stream, 200, 7168);
  const sm90::Arguments second = launch_boundary(stream, 200, 7168);
  const auto fields = [](const sm90::Arguments& a) {
    return std::tuple(a.state, a.timeout_flag, a.timeout_ns,
                      bits_as<std::array<int32_t, sizeof(a.plan) / 4>>(a.plan));
  };
  EXPECT_EQ(fields(first), fields(second));
  EXPECT_EQ(first.timeout_flag, gpu_->timeout_flag());
  EXPECT_GT(first.timeout_ns, 0U);
}

TEST_F(MhcLaunch, CapturedLaunchesShareNoState) {
  Graph graph;
  Stream stream{1, &graph};
  EXPECT_NE(launch_boundary(stream, 8, 4096).state, launch_boundary(stream, 8, 4096).state);
  EXPECT_EQ(graph.owned.size(), 2U);
}

TEST_F(MhcLaunch, TheGridAndTheStrandsFitAnyPartition) {
  for (const unsigned sms : {1, 8, 114, 132, 304}) {
    for (int hidden = sm90::kHiddenStep; hidden <= sm90::kMaxHidden; hidden += sm90::kHiddenStep) {
      for (const int tokens : {1, 9, 4096, SENNIT_MHC_MAX_TOKENS}) {
        Stream stream{1, nullptr, sms};
        const sm90::Arguments arguments = launch_boundary(stream, tokens, hidden);
        SCOPED_TRACE(testing::Message() << sms << " SMs, T " << tokens << ", H " << hidden);
        ASSERT_TRUE(launches_.back().blocks >= 1 && launches_.back().blocks <= sms);
        ASSERT_TRUE(arguments.plan.groups >= 1 &&
                    arguments.plan.groups <= ceil_div(tokens, sm90::kTileTokens));
        ASSERT_LE(arguments.plan.groups * arguments.plan.slices, sm90::kMaxStrands);
      }
    }
  }
}

TEST_F(MhcLaunch, ThePortableGridCoversEveryTokenAndNeedsNoState) {
  Stream stream{1};
  for (const pack::KernelSpec& kernel : post_pre_.kernels) {
    if (kernel.variant < 1) continue;
    launch_kernel(kernel, stream, 1001, 100);
    EXPECT_EQ(static_cast<int>(launches_.back().blocks), ceil_div(1001, kernel.variant)) << kernel.name;
    EXPECT_FALSE(launches_.back().programmatic);
  }
  EXPECT_FALSE(launches_.empty());
  EXPECT_TRUE(memory_.empty());
}

}  // namespace
}  // namespace sennit::mhc
