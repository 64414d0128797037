// Tests of the HIP driver through the double, which this program is linked to as PyTorch is to the real one.
#pragma once

#include <gtest/gtest.h>

#include "core/status.h"
#include "device/hip/driver.h"
#include "hip/double.h"

namespace sennit::device::hip {

// The double's cards.
inline constexpr DLDevice kGfx942{kDLROCM, 0};
inline constexpr DLDevice kGfx950{kDLROCM, 1};
inline constexpr DLDevice kGfx1250{kDLROCM, 2};
inline constexpr DLDevice kStrict{kDLROCM, 3};
inline constexpr DLDevice kStrictUnnamed{kDLROCM, 4};
inline constexpr DLDevice kGfx90a{kDLROCM, 5};

class HipTest : public testing::Test {
 protected:
  // Whatever a test did, the caller finds its thread as it left it.
  void TearDown() override {
    int device = -1;
    hipStreamCaptureMode mode{};
    hip_.hipGetDevice(&device);
    hip_.hipThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(device, 0);
    EXPECT_EQ(mode, hipStreamCaptureMode{});
    EXPECT_EQ(hip_.hipGetLastError(), kSuccess);
  }

  void* new_stream(DLDevice device) {
    void* stream = nullptr;
    SENNIT_HIP(hip_, hipSetDevice, device.device_id);
    SENNIT_HIP(hip_, hipStreamCreateWithFlags, &stream, kStreamNonBlocking);
    SENNIT_HIP(hip_, hipSetDevice, 0);
    return stream;
  }

  template <class Body>
  static void expect_failure(sennit_status status, const std::string& part, Body body) {
    ASSERT_EQ(guarded(body), status);
    EXPECT_NE(std::string(sennit_last_error()).find(part), std::string::npos) << sennit_last_error();
  }

  const Driver& hip_ = *find_driver();
};

}  // namespace sennit::device::hip
