// Shares out one device's groups of SMs, so that partitions which exist together are disjoint.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "device/partitioner.h"

namespace sennit::device {

class PartitionPool {
 public:
  struct Grant {
    Piece piece;
    int sm_count = 0;
    int cluster_sm_count = 0;  // those that are not scattered
    void* stream = nullptr;
  };

  // `units` is how messages call the device's SMs: "SMs of cuda:0".
  PartitionPool(std::unique_ptr<Partitioner> partitioner, std::string units);

  // A grant for each size, or it throws and grants nothing.
  std::vector<Grant> split(std::span<const int32_t> sizes);

  void release(const Grant& grant) noexcept;
  int available();

 private:
  // The cut in use, and which of its pieces are held.
  struct Holdings {
    std::vector<bool> groups;
    bool remainder = false;

    [[nodiscard]] int cut() const { return static_cast<int>(groups.size()); }
    [[nodiscard]] int free_groups() const { return static_cast<int>(std::ranges::count(groups, false)); }
  };

  [[nodiscard]] int free_sms(const Holdings& held) const;
  [[nodiscard]] int largest_piece(const Holdings& held) const;
  void widen_remainder(int wanted, Holdings& held) const;
  [[nodiscard]] Grant take(int wanted, Holdings& held) const;

  std::unique_ptr<Partitioner> partitioner_;
  std::string units_;
  Layout layout_;
  std::mutex mutex_;
  Holdings held_;
  // Streams are kept, because graphs and allocators remember them, and reused, so that they stay few.
  std::map<Piece, void*> streams_;
};

}  // namespace sennit::device
