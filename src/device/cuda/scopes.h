// Changes to a thread's driver state that last for a scope.
#pragma once

#include "device/cuda/driver.h"

namespace sennit::device::cuda {

// Lets this thread allocate and load while some stream is being captured. None of it joins the graph.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    SENNIT_CU(driver_, cuThreadExchangeStreamCaptureMode, &mode_);
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Makes `context` current for a scope. Null leaves the thread as it is.
class ContextScope {
 public:
  ContextScope(const Driver& driver, CUcontext context) : driver_(driver), context_(context) {
    if (context_ != nullptr) SENNIT_CU(driver_, cuCtxPushCurrent, context_);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (context_ != nullptr) driver_.cuCtxPopCurrent(&context_);
  }

 private:
  const Driver& driver_;
  CUcontext context_;
};

}  // namespace sennit::device::cuda
