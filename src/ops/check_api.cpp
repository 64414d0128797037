// The C entry point for failures that no call was there to return.
#include "core/status.h"
#include "ops/comm/registry.h"

sennit_status sennit_device_check(DLDevice device) {
  return sennit::guarded([=] {
    sennit::comm::registry::report(device);
    if (device.device_type != kDLCPU) sennit::device::gpu(device).check();
  });
}
