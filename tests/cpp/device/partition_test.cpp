#include <random>

#include "core/status.h"
#include "device/cpu/device.h"
#include "device/fake_green_driver.h"
#include "device/partition_pool.h"

namespace sennit::device::cuda {
namespace {

constexpr int32_t kRest = SENNIT_PARTITION_REST;

class GreenContexts : public FakeGreenDriverTest {
 protected:
  using Grants = std::vector<PartitionPool::Grant>;

  // Each stream has the SMs that its grant reports, and shares none.
  static void expect_sound(const Grants& grants) {
    Sms taken;
    for (const auto& grant : grants) {
      const Sms& sms = sms_of(grant.stream);
      EXPECT_EQ(grant.sm_count, sms.count());
      EXPECT_EQ(grant.cluster_sm_count, sms.count() - (sms >> kGroupedSms).count());
      EXPECT_TRUE((taken & sms).none());
      taken |= sms;
    }
  }

  // The sizes that a split gives. It releases them.
  std::vector<int> granted(const std::vector<int32_t>& sizes) {
    const Grants grants = pool_->split(sizes);
    expect_sound(grants);
    std::vector<int> counts;
    for (const auto& grant : grants) {
      counts.push_back(grant.sm_count);
      pool_->release(grant);
    }
    return counts;
  }

  std::string refusal(const std::vector<int32_t>& sizes, sennit_status expected = SENNIT_INVALID_VALUE) {
    const int before = pool_->available();
    EXPECT_EQ(guarded([&] { pool_->split(sizes); }), expected);
    EXPECT_EQ(pool_->available(), before);
    return sennit_last_error();
  }

  std::unique_ptr<PartitionPool> pool_ =
      std::make_unique<PartitionPool>(open_partitioner(driver_, green_, 0), "SMs");
};

TEST_F(GreenContexts, SizesRoundUpAndTheLargestTakesTheRemainder) {
  EXPECT_EQ(granted({16, kRest}), (std::vector{16, 116}));
  EXPECT_EQ(granted({116, 16}), (std::vector{116, 16}));
  EXPECT_EQ(granted({kRest, 12, 1, 21}), (std::vector{84, 16, 8, 24}));
  EXPECT_EQ(granted({132}), std::vector{132});
}

TEST_F(GreenContexts, TheScatteredSmsGoToASizeThatTheyComplete) {
  EXPECT_EQ(granted({20, 20, kRest}), (std::vector{20, 24, 88}));
  const auto in_whole_groups = [&](int32_t size) {
    std::vector<int> counts;
    for (const auto& grant : pool_->split(std::vector{size, kRest})) {
      counts.push_back(grant.cluster_sm_count);
      pool_->release(grant);
    }
    return counts;
  };
  EXPECT_EQ(in_whole_groups(16), (std::vector{16, 104}));
  EXPECT_EQ(in_whole_groups(20), (std::vector{8, 112}));
  EXPECT_EQ(in_whole_groups(120), (std::vector{120, 0}));
}

TEST_F(GreenContexts, ASecondSplitGetsOnlyWhatTheFirstLeft) {
  EXPECT_TRUE(refusal({120, 22}).starts_with("sizes[0]: asked for 120, but 108 of the 132 SMs are free"));
  const auto first = pool_->split(std::vector{120});
  EXPECT_TRUE(refusal({22}).starts_with("sizes[0]: asked for 22, but 12 of the 132 SMs are free"));
  EXPECT_EQ(pool_->split(std::vector{kRest})[0].sm_count, 12);
  pool_->release(first[0]);
  EXPECT_EQ(granted({22}), std::vector{24});
}

TEST_F(GreenContexts, WhileAPartitionIsHeldTheScatteredSmsJoinNoGroup) {
  const Grants first = pool_->split(std::vector{16});
  EXPECT_EQ(granted({kRest}), std::vector{104});
  EXPECT_EQ(granted({20}), std::vector{24});
  EXPECT_TRUE(
      refusal({116}).starts_with("sizes[0]: asked for 116, but an earlier split left the 116 free SMs "
                                 "in two parts that the driver cannot join, of 104 and 12"));
  pool_->release(first[0]);
  EXPECT_EQ(granted({116}), std::vector{116});
}

TEST_F(GreenContexts, WhileAPartitionIsHeldAReleasedRemainderStaysWhole) {
  const Grants first = pool_->split(std::vector{20, 8});
  pool_->release(first[0]);
  EXPECT_EQ(granted({20, kRest}), (std::vector{20, 104}));
  const Grants groups = pool_->split(std::vector{kRest});
  EXPECT_EQ(granted({8}), std::vector{20});
  expect_sound({first[1], groups[0], pool_->split(std::vector{kRest})[0]});
}

TEST_F(GreenContexts, AnyOrderOfSplitsAndReleasesKeepsPartitionsDisjoint) {
  std::minstd_rand random(1);
  Grants held;
  int splits = 0;
  for (int turn = 0; turn < 2000; ++turn) {
    std::vector<int32_t> sizes(1 + random() % 3);
    for (int32_t& size : sizes) size = static_cast<int32_t>(4 + random() % 12 * 4);
    if (random() % 3 == 0) sizes.back() = kRest;
    const sennit_status status = guarded([&] {
      const Grants grants = pool_->split(sizes);
      for (size_t i = 0; i < sizes.size(); ++i) EXPECT_GE(grants[i].sm_count, sizes[i]);
      held.insert(held.end(), grants.begin(), grants.end());
      ++splits;
    });
    ASSERT_TRUE(status == SENNIT_OK || status == SENNIT_INVALID_VALUE) << sennit_last_error();
    expect_sound(held);
    int free = kSms;
    for (const auto& grant : held) free -= grant.sm_count;
    ASSERT_EQ(pool_->available(), free);
    std::erase_if(held,
                  [&](const auto& grant) { return random() % 2 == 0 && (pool_->release(grant), true); });
  }
  EXPECT_GT(splits, 500);
}

TEST_F(GreenContexts, ADriverThatCutsOtherwiseIsRefused) {
  most_groups_ = 1;
  EXPECT_EQ(refusal({16, kRest}, SENNIT_DEVICE_ERROR),
            "cuDevSmResourceSplitByCount: expected 2 groups and 116 SMs more, got 1 and 124");
}

TEST_F(GreenContexts, AStreamIsKeptAndReused) {
  for (int i = 0; i < 3; ++i) granted({16, kRest});
  EXPECT_EQ(contexts_, 2);
}

TEST_F(GreenContexts, AFailedSplitGrantsNothing) {
  EXPECT_TRUE(refusal({8, 0}).starts_with("sizes[1]"));
  EXPECT_TRUE(refusal({kRest, kRest}).starts_with("sizes: expected at most one"));
  streams_to_refuse_after_ = 2;
  refusal({16, kRest}, SENNIT_OUT_OF_MEMORY);
  EXPECT_EQ(contexts_, 1);
  EXPECT_EQ(granted({16, kRest}), (std::vector{16, 116}));
}

TEST_F(GreenContexts, AnOldDriverIsRefused) {
  driver_.version = 12040;
  EXPECT_EQ(guarded([&] { find_green_driver(driver_); }), SENNIT_UNSUPPORTED);
  EXPECT_STREQ(sennit_last_error(), "the CUDA driver is 12.4, and partitions need 12.5 or later");
}

TEST(CpuPartition, TasksRunOnItsCoresOnly) {
  const int cores = cpu_cores();
  const std::vector<Partition> parts = Partition::split(kCpu, {1});
  ASSERT_EQ(parts[0].sm_count(), 1);
  const auto cores_of_a_task = [](const void* stream) {
    int seen = 0;
    CpuStream(stream).parallel_for(1, [&](int) { seen = cpu_cores(); });
    return seen;
  };
  EXPECT_EQ(cores_of_a_task(parts[0].stream()), 1);

  const auto* stream = static_cast<const sennit_cpu_stream*>(parts[0].stream());
  const sennit_cpu_stream* previous = nullptr;
  ASSERT_EQ(sennit_cpu_stream_override(stream, nullptr), SENNIT_OK);
  EXPECT_EQ(cores_of_a_task(nullptr), 1);
  ASSERT_EQ(sennit_cpu_stream_override(nullptr, &previous), SENNIT_OK);
  EXPECT_EQ(previous, stream);
  EXPECT_EQ(cores_of_a_task(nullptr), cores);
}

TEST(CpuPartition, ARefusedCallWritesNothing) {
  const int32_t too_many = cpu_cores() + 1;
  sennit_partition* partition = nullptr;
  EXPECT_EQ(sennit_partition_split(kCpu, &too_many, 1, &partition), SENNIT_INVALID_VALUE);
  EXPECT_EQ(sennit_partition_split(kCpu, &kRest, 0, &partition), SENNIT_INVALID_VALUE);
  EXPECT_EQ(sennit_partition_split(kCpu, nullptr, 1, &partition), SENNIT_INVALID_VALUE);
  EXPECT_EQ(sennit_partition_split(kCpu, &kRest, 1, nullptr), SENNIT_INVALID_VALUE);
  EXPECT_EQ(partition, nullptr);
  int32_t count = 0;
  EXPECT_EQ(sennit_partition_sm_count(partition, &count), SENNIT_INVALID_VALUE);
  sennit_partition_release(partition);
  ASSERT_EQ(sennit_partition_available(kCpu, &count), SENNIT_OK);
  EXPECT_EQ(count, cpu_cores());
}

}  // namespace
}  // namespace sennit::device::cuda
