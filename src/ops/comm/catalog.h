// The collectives' kernels, as the pack layer sees them.
#pragma once

#include "ops/catalog.h"
#include "ops/comm/protocol.h"
#include "pack/runtime/dispatch.h"

namespace sennit::comm {

// KernelSpec::variant is an Algorithm, with this added for the Hopper boundary.
inline constexpr int kSm90Boundary = 16;

inline Algorithm algorithm_of(const pack::KernelSpec& kernel) {
  return static_cast<Algorithm>(kernel.variant % kSm90Boundary);
}

pack::OpSpec describe(Op op);

// `bytes` is the size of x.
inline pack::Shape shape_of(int world, int64_t bytes) { return {world, bytes}; }

inline pack::Shape fused_shape_of(Type type, int64_t streams, int64_t hidden, int world, int64_t tokens) {
  return {static_cast<int64_t>(type), streams, hidden, world, tokens};
}

// For the kernels of control.cu, which start when the previous kernel has finished.
inline device::Launch control_launch(const pack::LoadedKernel& kernel, void* stream, device::Argument params,
                                     unsigned blocks = 1) {
  return {.kernel = kernel.handle,
          .stream = stream,
          .params = params,
          .blocks = blocks,
          .threads = kernel.spec->threads,
          .shared_bytes = 0,
          .programmatic = false};
}

// Whether one launch can serve a boundary of that shape.
bool can_fuse(const pack::Shape& shape);

}  // namespace sennit::comm
