#include "device/hip/partitioner.h"

#include "core/status.h"

namespace sennit::device::hip {
namespace {

constexpr int kWordBits = 32;

// The kernel driver gives bit i of a mask to chiplet i mod n, and the hardware deals a launch's blocks to
// all chiplets in turn. So a launch is as slow as the chiplet with the fewest CUs, and a group has one of
// each.
class MaskPartitioner final : public Partitioner {
 public:
  MaskPartitioner(const Driver& driver, Card& gpu, int chiplets) : hip_(driver), gpu_(gpu), cus_(chiplets) {
    CuMask usable{};  // ROC_GLOBAL_CU_MASK may have taken some away
    gpu_.aside([&] { usable = mask_of(hip_, nullptr); });
    for (int bit = 0; bit < static_cast<int>(usable.size()) * kWordBits; ++bit) {
      if ((usable[bit / kWordBits] >> bit % kWordBits & 1) == 0) continue;
      cus_[bit % chiplets].push_back(bit);
      words_ = bit / kWordBits + 1;
    }
    groups_ = std::ranges::min(cus_, {}, &std::vector<int>::size).size();
    if (groups_ == 0)
      fail(SENNIT_UNSUPPORTED, "device: cannot partition a GPU whose CU mask leaves a chiplet empty");
  }

  [[nodiscard]] Layout layout() const override {
    return {.groups = static_cast<int>(groups_), .group_sms = static_cast<int>(cus_.size())};
  }

  void* make_stream(const Piece& piece) override {
    CuMask mask{};
    for (const std::vector<int>& chiplet : cus_) {
      for (const int group : piece.groups)
        mask[chiplet[group] / kWordBits] |= 1U << chiplet[group] % kWordBits;
    }
    hipStream_t stream = nullptr;
    gpu_.aside([&] { SENNIT_HIP(hip_, hipExtStreamCreateWithCUMask, &stream, words_, mask.data()); });
    return stream;
  }

 private:
  const Driver& hip_;
  Card& gpu_;
  std::vector<std::vector<int>> cus_;  // each chiplet's bits
  size_t groups_ = 0;
  uint32_t words_ = 0;
};

}  // namespace

CuMask mask_of(const Driver& driver, void* stream) {
  // This call alone would take the legacy stream's name for an address.
  if (reinterpret_cast<uintptr_t>(stream) == kLegacyStream) stream = nullptr;
  CuMask mask{};
  SENNIT_HIP(driver, hipExtStreamGetCUMask, stream, mask.size(), mask.data());
  return mask;
}

std::unique_ptr<Partitioner> open_partitioner(const Driver& driver, Card& gpu, int chiplets) {
  return std::make_unique<MaskPartitioner>(driver, gpu, chiplets);
}

}  // namespace sennit::device::hip
