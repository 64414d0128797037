// The green contexts of an H100 that splits into at most 15 groups of 8, with 12 SMs over. It holds its
// caller to all that cuda.h says from CUDA 13.1 on, and promises no more: each split chooses other SMs.
#pragma once

#include <bitset>
#include <cstring>
#include <span>

#include "device/cuda/partitioner.h"
#include "device/fake_driver.h"

namespace sennit::device::cuda {

class FakeGreenDriverTest : public FakeDriverTest {
 protected:
  using Sms = std::bitset<kSms>;

  static constexpr unsigned kGroups = 15;
  static constexpr unsigned kGroupSms = 8;
  static constexpr unsigned kGroupedSms = kGroups * kGroupSms;  // the first ones

  FakeGreenDriverTest() {
    self_ = this;
    green_.cuDeviceGetDevResource = [](CUdevice, CUdevResource* card, CUdevResourceType) {
      return *card = resource({.sms = ~Sms(), .split = 0, .alignment = kGroupSms}), CUDA_SUCCESS;
    };
    green_.cuDevSmResourceSplitByCount = split_by_count;
    green_.cuDevResourceGenerateDesc = describe;
    green_.cuGreenCtxCreate = [](CUgreenCtx* context, CUdevResourceDesc description, CUdevice, unsigned) {
      EXPECT_GT(self_->context_depth_, 0) << "the primary context is not active";
      return *context = reinterpret_cast<CUgreenCtx>(description), ++self_->contexts_, CUDA_SUCCESS;
    };
    green_.cuGreenCtxDestroy = [](CUgreenCtx) { return --self_->contexts_, CUDA_SUCCESS; };
    green_.cuGreenCtxStreamCreate = [](CUstream* stream, CUgreenCtx context, unsigned, int) {
      *stream = reinterpret_cast<CUstream>(context);
      return --self_->streams_to_refuse_after_ == 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
    };
    driver_.cuStreamCreate = [](CUstream* stream, unsigned flags) {
      EXPECT_GT(self_->context_depth_, 0);
      EXPECT_EQ(flags, CU_STREAM_NON_BLOCKING);
      return *stream = reinterpret_cast<CUstream>(&self_->described_.emplace_back(~Sms())), CUDA_SUCCESS;
    };
  }

  static const Sms& sms_of(const void* stream) { return *static_cast<const Sms*>(stream); }

  GreenDriver green_{};
  int contexts_ = 0;
  int streams_to_refuse_after_ = 0;
  unsigned most_groups_ = kGroups;

 private:
  // What the driver keeps in a resource's opaque bytes.
  struct Opaque {
    Sms sms;
    unsigned split;  // 0 for the card
    unsigned alignment;
  };

  static CUdevResource resource(const Opaque& opaque) {
    CUdevResource made{};
    made.type = CU_DEV_RESOURCE_TYPE_SM;
    made.sm.smCount = opaque.sms.count();
    std::memcpy(made._internal_padding, &opaque, sizeof opaque);
    return made;
  }

  static Opaque opaque_of(const CUdevResource& resource) {
    Opaque opaque{};
    std::memcpy(static_cast<void*>(&opaque), resource._internal_padding, sizeof opaque);
    return opaque;
  }

  static CUresult split_by_count(CUdevResource* groups, unsigned* count, const CUdevResource* input,
                                 CUdevResource* remainder, unsigned flags, unsigned least) {
    if (opaque_of(*input).split != 0) return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
    if (*count == 0 || flags != 0 || least > kGroupSms) return CUDA_ERROR_INVALID_VALUE;
    const unsigned split = ++self_->splits_;
    *count = std::min(*count, self_->most_groups_);
    Sms left = ~Sms();
    for (unsigned group = 0; group < *count; ++group) {
      const Sms sms = Sms((1U << kGroupSms) - 1) << (group + split) % kGroups * kGroupSms;
      groups[group] = resource({.sms = sms, .split = split, .alignment = kGroupSms});
      left &= ~sms;
    }
    return *remainder = resource({.sms = left, .split = split, .alignment = 2}), CUDA_SUCCESS;
  }

  static CUresult describe(CUdevResourceDesc* description, CUdevResource* resources, unsigned count) {
    const Opaque first = opaque_of(*resources);
    Sms sms;
    for (const CUdevResource& each : std::span(resources, count)) {
      const Opaque opaque = opaque_of(each);
      if (opaque.split != first.split || opaque.alignment != first.alignment)
        return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
      sms |= opaque.sms;
    }
    return *description = reinterpret_cast<CUdevResourceDesc>(&self_->described_.emplace_back(sms)),
           CUDA_SUCCESS;
  }

  static inline FakeGreenDriverTest* self_ = nullptr;
  unsigned splits_ = 0;
  std::deque<Sms> described_;  // a description, its context and its stream all point to one
};

}  // namespace sennit::device::cuda
