// What partitions ask of a device. Each driver implements it once.
#pragma once

#include <compare>
#include <memory>
#include <vector>

namespace sennit::device {

// A device is equal groups of SMs, and maybe some more in places too small for the largest cluster.
struct Layout {
  int groups;
  int group_sms;
  int scattered_sms = 0;

  // What is left when `cut` groups are set apart.
  [[nodiscard]] int remainder_sms(int cut) const { return (groups - cut) * group_sms + scattered_sms; }
};

// One piece of a cut. A cut sets some groups apart, and its remainder is all else: the scattered SMs with the
// other groups. Only the pieces of one cut are sure to be disjoint. A device with no scattered SMs has one
// cut, of every group.
struct Piece {
  int cut = 0;              // how many groups are set apart
  std::vector<int> groups;  // some of those, or none for the remainder

  [[nodiscard]] bool is_remainder() const { return groups.empty(); }
  auto operator<=>(const Piece&) const = default;
};

class Partitioner {
 public:
  Partitioner() = default;
  Partitioner(const Partitioner&) = delete;
  Partitioner& operator=(const Partitioner&) = delete;
  virtual ~Partitioner() = default;

  [[nodiscard]] virtual Layout layout() const = 0;

  // A stream, never destroyed, whose work stays on the piece.
  virtual void* make_stream(const Piece& piece) = 0;
};

// A group for each core that the calling thread may use.
std::unique_ptr<Partitioner> open_cpu_partitioner();

}  // namespace sennit::device
