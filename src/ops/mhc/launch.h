// What the launch functions of both GPU tiers are given.
#pragma once

#include "ops/catalog.h"
#include "ops/mhc/params.h"

namespace sennit::mhc {

struct Placement {
  void* stream;
  int sm_count;
  void* workspace;
  // How long a wait may see no progress at all. Work that is running shows some within a second.
  uint64_t timeout_ns = 10'000'000'000;
};

struct BoundaryCall {
  device::Device& gpu;
  const Params& params;
  Placement placement;

  // Null for post, whose blocks share nothing.
  [[nodiscard]] std::shared_ptr<void> barrier_state() const {
    return params.fn != nullptr ? gpu.barrier_state(placement.stream) : nullptr;
  }
};

// Wraps the launch function of a kernel that reads Params::x_shares itself. Any other is given a plain x,
// which a launch before it has summed.
struct ReadsTerms {
  LaunchFunction<BoundaryCall> launch;

  void operator()(const pack::LoadedKernel& kernel, const BoundaryCall& call) const { launch(kernel, call); }
};

inline bool reads_terms(const Chosen<BoundaryCall>& kernel) {
  return kernel.function->target<ReadsTerms>() != nullptr;
}

size_t workspace_needed(DLDevice device, Type type, int64_t tokens, int64_t streams, int64_t hidden);

// What a GPU's call with terms needs beside that.
size_t summed_terms_bytes(Type type, int64_t tokens, int64_t hidden);

}  // namespace sennit::mhc
