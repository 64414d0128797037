// A sharded boundary, checked: the steps that make it up, which a GPU may fuse into one launch.
#pragma once

#include "ops/comm/check.h"
#include "ops/mhc/check.h"

namespace sennit::comm {

class ShardedBoundary {
 public:
  static constexpr size_t kMostGathers = 3;

  // It borrows `args`, and reads no tensor's data.
  ShardedBoundary(const sennit_mhc_args& args, std::optional<Dims> sizes, const sennit_comm_config& config);

  // Of x. It has no output yet.
  Call& scatter() { return scatter_; }

  // With x and the forms of y for all tokens.
  mhc::CheckedCall& whole() { return whole_; }

  // The boundary of this rank's tokens, if it has any. Its x and y are its shards of the whole.
  [[nodiscard]] mhc::Params own() const;

  // One for each form of y, in place.
  [[nodiscard]] std::span<const Call> gathers() const { return std::span(gathers_).first(gather_count_); }

  // Of each rank.
  [[nodiscard]] std::span<const uint64_t> tokens() const {
    return std::span(tokens_).first(config_.world_size);
  }

 private:
  void add_gather(const DLTensor& tensor, const Operands& operands);
  void add_rows(const DLTensor& tensor, void* data);
  void add_scales(const DLTensor& tensor);

  const sennit_comm_config& config_;
  mhc::CheckedCall whole_;
  Call scatter_;
  Lengths tokens_{};
  std::array<Call, kMostGathers> gathers_;
  size_t gather_count_ = 0;
};

}  // namespace sennit::comm
