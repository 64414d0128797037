// A CUDA driver in host memory, which records what the device layer asks of it. It runs no kernel.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <vector>

#include "device/cuda/device.h"

namespace sennit::device::cuda {

class FakeDriverTest : public testing::Test {
 protected:
  struct UserObject {
    void* data;
    CUhostFn destroy;
  };

  struct Graph {
    std::vector<UserObject*> owned;

    ~Graph() {
      for (const UserObject* object : owned) object->destroy(object->data);
    }
  };

  struct Stream {
    unsigned long long id;
    Graph* capturing = nullptr;
    unsigned green_sms = 0;
  };

  struct Launched {
    unsigned blocks;
    void* stream;
    bool programmatic;
  };

  static constexpr int kSms = 132;

  FakeDriverTest() {
    self_ = this;
    describe_the_device();
    track_contexts();
    provide_memory();
    provide_streams_and_graphs();
    gpu_ = open_device(driver_, 0);
  }

  void TearDown() override {
    EXPECT_EQ(context_depth_, 0);
    EXPECT_EQ(capture_mode_, CU_STREAM_CAPTURE_MODE_GLOBAL);
  }

  Driver driver_{};
  std::vector<Launched> launches_;
  std::function<void(const void* params)> on_launch_;
  int memsets_ = 0;
  int unsynchronized_memsets_ = 0;
  int context_depth_ = 0;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::deque<std::vector<unsigned char>> memory_;
  std::deque<UserObject> user_objects_;
  std::unique_ptr<Device> gpu_;

 private:
  template <class Handle>
  static Stream& stream_of(Handle handle) {
    return *reinterpret_cast<Stream*>(handle);
  }

  // The real driver would break a capture in progress on any thread.
  static void* allocate(size_t bytes) {
    EXPECT_EQ(self_->capture_mode_, CU_STREAM_CAPTURE_MODE_RELAXED);
    EXPECT_GT(self_->context_depth_, 0);
    return self_->memory_.emplace_back(bytes, 0xA5).data();
  }

  void describe_the_device() {
    driver_.cuGetErrorName = [](CUresult, const char** name) {
      return *name = "CUDA_ERROR_FAKE", CUDA_SUCCESS;
    };
    driver_.cuGetErrorString = [](CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; };
    driver_.cuDeviceGet = [](CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; };
    driver_.cuDeviceGetName = [](char* name, int, CUdevice) {
      return std::copy_n("Fake", 5, name), CUDA_SUCCESS;
    };
    driver_.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice) {
      *value = 0;
      if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 9;
      if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = kSms;
      return CUDA_SUCCESS;
    };
  }

  // The calling thread has no context of its own.
  void track_contexts() {
    driver_.cuCtxGetDevice = [](CUdevice* device) {
      return *device = 0, self_->context_depth_ > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
    };
    driver_.cuDevicePrimaryCtxRetain = [](CUcontext* context, CUdevice) {
      return *context = reinterpret_cast<CUcontext>(self_), CUDA_SUCCESS;
    };
    driver_.cuCtxPushCurrent = [](CUcontext) { return ++self_->context_depth_, CUDA_SUCCESS; };
    driver_.cuCtxPopCurrent = [](CUcontext*) { return --self_->context_depth_, CUDA_SUCCESS; };
    driver_.cuThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
      return std::swap(*mode, self_->capture_mode_), CUDA_SUCCESS;
    };
  }

  void provide_memory() {
    driver_.cuMemAlloc = [](CUdeviceptr* memory, size_t bytes) {
      return *memory = reinterpret_cast<CUdeviceptr>(allocate(bytes)), CUDA_SUCCESS;
    };
    driver_.cuMemHostAlloc = [](void** memory, size_t bytes, unsigned) {
      return *memory = allocate(bytes), CUDA_SUCCESS;
    };
    driver_.cuMemsetD8Async = [](CUdeviceptr memory, unsigned char value, size_t bytes, CUstream stream) {
      EXPECT_EQ(&stream_of(stream), &self_->own_stream_) << "a memset joined the caller's stream";
      std::fill_n(bytes_at(memory), bytes, value);
      ++self_->memsets_;
      ++self_->unsynchronized_memsets_;
      return CUDA_SUCCESS;
    };
    driver_.cuMemcpyHtoDAsync = [](CUdeviceptr to, const void* from, size_t bytes, CUstream) {
      return std::copy_n(static_cast<const unsigned char*>(from), bytes, bytes_at(to)), CUDA_SUCCESS;
    };
    driver_.cuStreamSynchronize = [](CUstream) { return self_->unsynchronized_memsets_ = 0, CUDA_SUCCESS; };
  }

  void provide_streams_and_graphs() {
    driver_.cuStreamCreate = [](CUstream* stream, unsigned flags) {
      EXPECT_EQ(flags, CU_STREAM_NON_BLOCKING);
      return *stream = reinterpret_cast<CUstream>(&self_->own_stream_), CUDA_SUCCESS;
    };
    driver_.cuStreamDestroy = [](CUstream) { return CUDA_SUCCESS; };
    driver_.cuStreamGetId = [](CUstream stream, unsigned long long* id) {
      return *id = stream_of(stream).id, CUDA_SUCCESS;
    };
    driver_.cuStreamGetGreenCtx = [](CUstream stream, CUgreenCtx* green) {
      return *green = stream_of(stream).green_sms > 0 ? reinterpret_cast<CUgreenCtx>(stream) : nullptr,
             CUDA_SUCCESS;
    };
    driver_.cuGreenCtxGetDevResource = [](CUgreenCtx green, CUdevResource* resource, CUdevResourceType) {
      return resource->sm.smCount = stream_of(green).green_sms, CUDA_SUCCESS;
    };
    driver_.cuStreamGetCaptureInfo_v2 = [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t*,
                                           CUgraph* graph, const CUgraphNode**, size_t*) {
      *graph = reinterpret_cast<CUgraph>(stream_of(stream).capturing);
      *status = *graph != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
      return CUDA_SUCCESS;
    };
    driver_.cuUserObjectCreate = [](CUuserObject* object, void* data, CUhostFn destroy, unsigned, unsigned) {
      self_->user_objects_.push_back({data, destroy});
      return *object = reinterpret_cast<CUuserObject>(&self_->user_objects_.back()), CUDA_SUCCESS;
    };
    driver_.cuUserObjectRelease = [](CUuserObject handle, unsigned) {
      const auto* object = reinterpret_cast<UserObject*>(handle);
      return object->destroy(object->data), CUDA_SUCCESS;
    };
    driver_.cuGraphRetainUserObject = [](CUgraph graph, CUuserObject object, unsigned, unsigned) {
      return reinterpret_cast<Graph*>(graph)->owned.push_back(reinterpret_cast<UserObject*>(object)),
             CUDA_SUCCESS;
    };
    driver_.cuLaunchKernelEx = [](const CUlaunchConfig* config, CUfunction, void** params, void**) {
      EXPECT_GT(self_->context_depth_, 0);
      EXPECT_EQ(self_->unsynchronized_memsets_, 0);
      const bool programmatic =
          config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      self_->launches_.push_back({config->gridDimX, config->hStream, programmatic});
      if (self_->on_launch_) self_->on_launch_(*params);
      return CUDA_SUCCESS;
    };
  }

  static unsigned char* bytes_at(CUdeviceptr memory) {
    return reinterpret_cast<unsigned char*>(memory);  // NOLINT(performance-no-int-to-ptr)
  }

  static inline FakeDriverTest* self_ = nullptr;  // the driver's functions take no closure
  Stream own_stream_{0};
};

}  // namespace sennit::device::cuda
