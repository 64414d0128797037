#include "ops/mhc/launch.h"

#include "ops/mhc/portable/plan.h"

namespace sennit::mhc {

// It depends on the shape alone, so that a new pack or tuned row never outgrows a caller's workspace.
size_t workspace_needed(DLDevice device, Type type, int64_t tokens, int64_t streams, int64_t hidden) {
  const bool gpu = device.device_type == kDLCUDA || device.device_type == kDLROCM;
  return gpu ? portable::workspace_size(type, tokens, streams, hidden) : 0;
}

}  // namespace sennit::mhc
