// A collective's arguments, checked and reduced to bytes.
#pragma once

#include <sennit/comm.h>

#include "core/tensor.h"
#include "ops/comm/protocol.h"
#include "ops/mhc/params.h"

namespace sennit::comm {

struct Call {
  Signature signature;  // but for what the communicator and its back end add
  uint64_t bytes;       // of x
  Source source;
  Type type;  // of a sum
  Shards x;
  Shards out;
  void* stream;
};

// Reads no tensor's data. If it does not `move_data`, it looks at x's shape and type alone.
Call check_call(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config,
                bool move_data);

// The bytes of args.out, which may be of any type.
std::span<uint8_t> check_output(const sennit_comm_args& args, const sennit_comm_config& config);

// The all-reduce of a boundary's x, which `boundary` has checked. It has no output yet.
Call check_boundary_call(const sennit_mhc_args& args, const mhc::Params& boundary,
                         const sennit_comm_config& config);

}  // namespace sennit::comm
