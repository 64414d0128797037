#include <set>

#include "core/host_device.h"
#include "device/hip/partitioner.h"
#include "device/hip_fixture.h"

namespace sennit::device::hip {
namespace {

using HipDevice = HipTest;
using HipSharing = HipTest;
using HipPartitions = HipTest;

constexpr int kFails = 999;  // hipErrorUnknown

TEST_F(HipDevice, DescribesTheExactTarget) {
  const auto target_of = [](DLDevice device) {
    sennit_device_info info{};
    info.struct_size = sizeof info;
    sennit::check(sennit_device_describe(device, &info));
    EXPECT_EQ(info.driver_version, 7010);
    return fmt::format("{} with {}", info.target, info.sm_count);
  };
  const int before = hip_double_live_objects();
  EXPECT_EQ(target_of(kGfx942), "gfx942:sramecc+:xnack- with 304");
  EXPECT_EQ(target_of(kGfx950), "gfx950:sramecc+:xnack- with 256");  // its revision is 0 too
  EXPECT_EQ(target_of(kGfx1250), "gfx1250 with 256");
  EXPECT_EQ(target_of(kStrict), "gfx1250-strict with 256");
  EXPECT_EQ(target_of(kStrictUnnamed), "gfx1250-strict:xnack+ with 256");
  EXPECT_EQ(gpu(kGfx950).properties().max_shared_bytes, 160 << 10);
  EXPECT_EQ(gpu(kGfx90a).properties().clock_speed, 0.25);
  EXPECT_EQ(gpu(kStrictUnnamed).properties().clock_speed, 1);  // it reports no rate
  EXPECT_EQ(hip_double_live_objects(), before);

  int32_t count = 0;
  EXPECT_EQ(sennit_device_count(kDLROCM, &count), SENNIT_OK);
  EXPECT_EQ(count, 6);
  expect_failure(SENNIT_INVALID_VALUE, "rocm:6, but this process sees 6 ROCm", [] { gpu({kDLROCM, 6}); });
}

TEST_F(HipDevice, EachStreamHasItsOwnZeroedState) {
  Device& device = gpu(kGfx950);
  void* stream = new_stream(kGfx950);
  auto* state = static_cast<unsigned char*>(device.barrier_state(stream).get());
  EXPECT_EQ(static_cast<size_t>(std::count(state, state + kBarrierStateBytes, 0)), kBarrierStateBytes);
  EXPECT_EQ(device.barrier_state(stream).get(), state);
  EXPECT_NE(device.barrier_state(nullptr).get(), state);
  hip_.hipStreamDestroy(stream);
  EXPECT_NE(device.barrier_state(new_stream(kGfx950)).get(), state);  // which may have the same handle
}

TEST_F(HipDevice, ACaptureNeedsNoWarmUpAndItsGraphOwnsItsStates) {
  Device& device = gpu(kGfx1250);
  void* stream = new_stream(kGfx1250);
  const auto capture = [&](std::set<void*>& states) {
    hip_double_begin_capture(stream);
    for (int i = 0; i < 3; ++i) states.insert(device.barrier_state(stream).get());
    device.timeout_flag();
    void* graph = hip_double_end_capture(stream);
    EXPECT_NE(graph, nullptr);
    return graph;
  };
  std::set<void*> first;
  void* passing = capture(first);
  std::set<void*> both = first;
  void* lasting = capture(both);
  EXPECT_EQ(both.size(), 6U);
  hip_double_destroy_graph(passing);
  const int objects = hip_double_live_objects();
  std::set<void*> later;
  for (int i = 0; i < StatePool::kBatch; ++i) hip_double_destroy_graph(capture(later));
  EXPECT_EQ(hip_double_live_objects(), objects);
  std::erase_if(both, [&](void* state) { return !later.contains(state); });
  EXPECT_EQ(both, first);
  hip_double_destroy_graph(lasting);
}

TEST_F(HipDevice, AStateThatTheGraphRefusesIsNotLost) {
  Device& device = gpu(kGfx942);
  void* stream = new_stream(kGfx942);
  hip_double_begin_capture(stream);
  device.barrier_state(stream);
  const int objects = hip_double_live_objects();
  for (const char* call : {"hipUserObjectCreate", "hipGraphRetainUserObject"}) {
    for (int i = 0; i < StatePool::kBatch; ++i) {
      hip_double_fail(call, kFails);
      expect_failure(SENNIT_DEVICE_ERROR, call, [&] { device.barrier_state(stream); });
    }
  }
  EXPECT_EQ(hip_double_live_objects(), objects);
  hip_double_destroy_graph(hip_double_end_capture(stream));
}

TEST_F(HipDevice, AnEventThatIsNotReadyIsNoError) {
  Card& device = card(kGfx942);
  const std::shared_ptr<void> event = device.make_event();
  hip_double_fail("hipEventQuery", static_cast<int>(kNotReady));
  EXPECT_FALSE(device.has_passed(event.get()));
  EXPECT_TRUE(device.has_passed(event.get()));
  hip_double_fail("hipEventQuery", kFails);
  expect_failure(SENNIT_DEVICE_ERROR, "hipEventQuery", [&] { device.has_passed(event.get()); });
}

TEST_F(HipDevice, ACaptureThatSomethingElseBrokeIsAnError) {
  void* stream = new_stream(kGfx942);
  hip_double_begin_capture(stream);
  EXPECT_FALSE(succeeded(hip_, hip_.hipStreamSynchronize(nullptr)));
  expect_failure(SENNIT_DEVICE_ERROR, "invalidated", [&] { gpu(kGfx942).barrier_state(stream); });
  EXPECT_EQ(hip_double_end_capture(stream), nullptr);
}

TEST_F(HipDevice, ATimeoutIsReportedOnceThroughCoherentMemory) {
  uint32_t* flag = gpu(kGfx950).timeout_flag();
  EXPECT_EQ(hip_double_flags_of(flag), kHostPortable | kHostMapped | kHostCoherent);
  EXPECT_EQ(sennit_device_check(kGfx950), SENNIT_OK);
  *flag = 1;
  expect_failure(SENNIT_TIMEOUT, "rocm:1: a wait ran out", [] { gpu(kGfx950).check(); });
  EXPECT_EQ(sennit_device_check(kGfx950), SENNIT_OK);
}

TEST_F(HipDevice, RefusesWhatHipCannotLaunch) {
  const Properties argument{};
  Launch launch{nullptr, nullptr, &argument, 1U << 24, 256, 0, false};
  expect_failure(SENNIT_UNSUPPORTED, "16777216 blocks of 256 threads", [&] { gpu(kGfx942).launch(launch); });
  launch.blocks = launch.cluster = 2;
  expect_failure(SENNIT_UNSUPPORTED, "clusters", [&] { gpu(kGfx942).launch(launch); });
  expect_failure(SENNIT_UNSUPPORTED, "tensor maps", [] { gpu(kGfx942).map({}); });
}

TEST_F(HipDevice, AFailedLoadNamesTheSettingWhereRocmHidesTheStepping) {
  const std::array<std::byte, 64> junk{};
  expect_failure(SENNIT_DEVICE_ERROR, "HSA_DISABLE_GFX12_STRICT=0", [&] { gpu(kStrictUnnamed).load(junk); });
  expect_failure(SENNIT_DEVICE_ERROR, "hipModuleLoadData failed", [&] { gpu(kStrict).load(junk); });
  EXPECT_TRUE(std::string(sennit_last_error()).ends_with("not an ELF file"));
}

TEST_F(HipSharing, PeersMemoryIsUncachedAndZeroAndIsFreedDuringACapture) {
  void* stream = new_stream(kGfx950);
  const int before = hip_double_live_objects();
  hip_double_begin_capture(stream);
  {
    const auto sharing = open_gpu_sharing(kGfx950);
    const Memory window = sharing->allocate(100);
    const Memory report = sharing->allocate_on_host(100);
    EXPECT_EQ(hip_double_flags_of(window.get()), kMallocUncached);
    EXPECT_NE(hip_double_flags_of(report.get()) & kHostCoherent, 0);
    for (const Memory& memory : {window, report})
      EXPECT_EQ(std::count(memory.get(), memory.get() + 100, 0), 100);
    sharing->write(window.get() + 1, std::array{std::byte{7}});
    EXPECT_EQ(window.get()[1], 7);
    EXPECT_FALSE(sharing->has_programmatic_launch());
  }
  void* graph = hip_double_end_capture(stream);
  ASSERT_NE(graph, nullptr);
  hip_double_destroy_graph(graph);
  EXPECT_EQ(hip_double_live_objects(), before);
}

TEST_F(HipSharing, AFailedAllocationLeavesNothingBehind) {
  const auto sharing = open_gpu_sharing(kGfx950);
  const int before = hip_double_live_objects();
  hip_double_fail("hipExtMallocWithFlags", static_cast<int>(kOutOfMemory));
  expect_failure(SENNIT_OUT_OF_MEMORY, "hipExtMallocWithFlags", [&] { sharing->allocate(64); });
  for (const char* call : {"hipSetDevice", "hipThreadExchangeStreamCaptureMode", "hipStreamCreateWithFlags",
                           "hipMemsetAsync", "hipStreamSynchronize"}) {
    hip_double_fail(call, kFails);
    expect_failure(SENNIT_DEVICE_ERROR, call, [&] { sharing->allocate(64); });
  }
  EXPECT_EQ(hip_double_live_objects(), before);
}

TEST_F(HipSharing, AHandleStandsForItsWholeAllocation) {
  const auto owner = open_gpu_sharing(kGfx942);
  const auto peer = open_gpu_sharing(kGfx950);
  const Memory memory = owner->allocate(4096);
  const int before = hip_double_live_objects();
  const Exported exported = owner->export_memory(memory.get() + 512, 3584, -1);
  EXPECT_EQ(exported.offset, 512U);
  EXPECT_EQ(peer->import_memory(exported, 3584).get(), memory.get() + 512);
  EXPECT_EQ(hip_double_live_objects(), before);
  EXPECT_NE(owner->allocation_id(memory.get()), owner->allocation_id(owner->allocate(1).get()));
  EXPECT_EQ(owner->allocation_id(memory.get()), owner->allocation_id(memory.get() + 512));
}

TEST_F(HipSharing, WhatCannotBeSharedIsUnsupported) {
  const auto sharing = open_gpu_sharing(kGfx942);
  const Memory memory = sharing->allocate(64);
  const uint8_t foreign = 0;
  EXPECT_EQ(sharing->allocation_id(&foreign), 0U);
  expect_failure(SENNIT_UNSUPPORTED, "hipMemGetAddressRange",
                 [&] { sharing->export_memory(&foreign, 1, -1); });
  expect_failure(SENNIT_UNSUPPORTED, "span", [&] { sharing->export_memory(memory.get() + 1, 64, -1); });
  expect_failure(SENNIT_UNSUPPORTED, "hipIpcOpenMemHandle", [&] { sharing->import_memory({}, 1); });
  hip_double_fail("hipDeviceEnablePeerAccess", kFails);
  expect_failure(SENNIT_UNSUPPORTED, "hipDeviceEnablePeerAccess", [&] { sharing->reach(kGfx950); });
  for (const DLDevice peer : {kGfx942, kGfx950, kGfx950}) EXPECT_NO_THROW(sharing->reach(peer));
}

TEST_F(HipSharing, ACallWaitsForTheLastOneOnlyOnAnotherStreamAndOutsideACapture) {
  const auto sharing = open_gpu_sharing(kGfx950);
  const auto waits_after_a_call = [&](void* stream) {
    sharing->begin_ordered(stream);
    sharing->end_ordered(stream);
    return hip_double_waits_of(stream);
  };
  void* first = new_stream(kGfx950);
  void* second = new_stream(kGfx950);
  EXPECT_EQ(waits_after_a_call(first), 0);
  EXPECT_EQ(waits_after_a_call(first), 0);
  EXPECT_EQ(waits_after_a_call(second), 1);
  hip_double_begin_capture(first);
  EXPECT_EQ(waits_after_a_call(first), 0);
  hip_double_destroy_graph(hip_double_end_capture(first));
}

TEST_F(HipPartitions, MasksAreDisjointAndEvenAcrossChiplets) {
  constexpr int kChipletCount = 8;
  for (const DLDevice device : {kGfx942, kGfx950, kGfx1250}) {
    const int cus = gpu(device).properties().sm_count;
    std::vector<Partition> parts = Partition::split(device, {20, 1});
    for (Partition& later : Partition::split(device, {SENNIT_PARTITION_REST, 64}))
      parts.push_back(std::move(later));
    std::vector<int> sizes;
    std::vector<int> owners(cus);
    for (const Partition& part : parts) {
      CuMask mask{};
      card(device).aside([&] { mask = mask_of(hip_, part.stream()); });
      std::vector<int> shares(kChipletCount);
      for (int cu = 0; cu < cus; ++cu) {
        const int bit = mask[cu / 32] >> cu % 32 & 1;
        shares[cu % kChipletCount] += bit;
        owners[cu] += bit;
      }
      EXPECT_EQ(shares, std::vector(kChipletCount, part.sm_count() / kChipletCount));
      EXPECT_EQ(gpu(device).sm_count(part.stream()), part.sm_count());
      sizes.push_back(part.sm_count());
    }
    EXPECT_EQ(sizes, (std::vector{24, 8, cus - 96, 64}));
    EXPECT_EQ(owners, std::vector(cus, 1));
    EXPECT_EQ(gpu(device).sm_count(nullptr), cus);
    EXPECT_EQ(gpu(device).sm_count(bits_as<void*>(kLegacyStream)), cus);
  }
}

TEST_F(HipPartitions, OneChipletIsSplitToTheCu) {
  EXPECT_EQ(Partition::split(kGfx90a, {21})[0].sm_count(), 21);
}

TEST_F(HipPartitions, AFailedSplitGrantsNothing) {
  expect_failure(SENNIT_INVALID_VALUE, "256 CUs of rocm:3", [] { Partition::split(kStrict, {250, 1}); });
  hip_double_fail("hipExtStreamCreateWithCUMask", kFails);
  expect_failure(SENNIT_DEVICE_ERROR, "hipExtStreamCreateWithCUMask", [] { Partition::split(kStrict, {8}); });
  EXPECT_EQ(Partition::split(kStrict, {SENNIT_PARTITION_REST})[0].sm_count(), 256);
}

}  // namespace
}  // namespace sennit::device::hip
