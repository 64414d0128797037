// A collective's arguments, checked and reduced to bytes.
#pragma once

#include <sennit/comm.h>

#include "core/tensor.h"
#include "ops/comm/protocol.h"
#include "ops/mhc/params.h"

namespace sennit::comm {

struct Call {
  Signature signature;  // but for what the communicator and its back end add
  uint64_t bytes;       // of the largest x of any rank
  std::span<const uint8_t> x;
  Source source;
  Type type;  // of a sum
  Operands operands;
  void* stream;

  [[nodiscard]] bool gathers() const { return signature.collective == Collective::kAllGather; }
  [[nodiscard]] bool scatters() const {
    return signature.collective == Collective::kReduceScatter ||
           signature.collective == Collective::kPostPreSharded;
  }

  // The same reduction, into other memory.
  [[nodiscard]] Call into(uint8_t* sums) const {
    Call moved = *this;
    moved.operands.own.data = sums;
    return moved;
  }
};

// Each rank's length along the dimension that is split.
using Lengths = std::array<uint64_t, kMaxRanks>;

std::optional<Dims> read_sizes(const int64_t* sizes, size_t count);

// Looks at the shapes and types of args.x and args.sizes alone.
Call describe_call(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config);

// Reads no tensor's data.
Call check_call(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config);

// The bytes of args.out, which may be of any type.
std::span<uint8_t> check_output(const sennit_comm_args& args, const sennit_comm_config& config);

// The reduction of a boundary's x, which `boundary` has checked. It has no output yet.
Call check_boundary_call(Collective collective, const sennit_mhc_args& args, std::optional<Dims> sizes,
                         const mhc::Params& boundary, const sennit_comm_config& config);

void refuse_terms(const sennit_mhc_args& args);

// Cuts each of `rows` rows, `pitch` bytes apart, into the ranks' lengths. An entry has `entry_bytes`.
Operands cut_rows(void* whole, uint64_t rows, uint64_t pitch, uint64_t entry_bytes,
                  std::span<const uint64_t> lengths);

// Throws SENNIT_UNSUPPORTED if `bytes` of the tensor of that name would not fit a staging buffer.
void expect_room(const char* name, uint64_t bytes, const sennit_comm_config& config);

}  // namespace sennit::comm
