#include "device/cuda/partitioner.h"

#include <map>

#include "core/status.h"
#include "device/cuda/scopes.h"

#define SENNIT_GREEN(name, ...) check(cu_, green_.name(__VA_ARGS__), #name)

namespace sennit::device::cuda {
namespace {

constexpr int kOldestGreenDriver = 12050;  // for cuGreenCtxStreamCreate

// The driver promises disjoint sets only within one split, and combines only those of its outputs that have
// the same co-scheduling alignment, which the remainder need not have. So each cut is one split of the card,
// into the smallest groups that can run a thread-block cluster, and its remainder is never combined. Nor is
// it split again, which cuda.h discourages.
class CudaPartitioner final : public Partitioner {
 public:
  CudaPartitioner(const Driver& driver, const GreenDriver& green, int index) : cu_(driver), green_(green) {
    const RelaxedCapture relaxed(cu_);
    SENNIT_CU(cu_, cuDeviceGet, &device_, index);
    SENNIT_GREEN(cuDeviceGetDevResource, device_, &card_, CU_DEV_RESOURCE_TYPE_SM);
    constexpr int kFewestSms = 1;  // the driver rounds it up to its own least
    Cut finest = split(sms_of(card_), kFewestSms);
    if (finest.groups.empty()) fail(SENNIT_UNSUPPORTED, "device: the CUDA driver makes no group of its SMs");
    layout_ = {.groups = static_cast<int>(finest.groups.size()),
               .group_sms = sms_of(finest.groups.front()),
               .scattered_sms = sms_of(finest.remainder)};
    cuts_.emplace(layout_.groups, std::move(finest));
  }

  [[nodiscard]] Layout layout() const override { return layout_; }

  void* make_stream(const Piece& piece) override {
    const RelaxedCapture relaxed(cu_);
    // cuda.h asks for it to be active. The scope's end brings back the caller's context, and so its device.
    if (primary_ == nullptr) SENNIT_CU(cu_, cuDevicePrimaryCtxRetain, &primary_, device_);
    const ContextScope scope(cu_, primary_);
    if (piece.cut == 0) {  // the whole card, which is no split's output
      CUstream stream = nullptr;
      SENNIT_CU(cu_, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
      return stream;
    }
    const Cut& cut = cut_of(piece.cut);
    std::vector<CUdevResource> chosen;
    if (piece.is_remainder()) chosen.push_back(cut.remainder);
    for (const int group : piece.groups) chosen.push_back(cut.groups[group]);
    return green_stream(chosen);
  }

 private:
  struct Cut {
    std::vector<CUdevResource> groups;
    CUdevResource remainder;
  };

  static int sms_of(const CUdevResource& resource) {
    return resource.type == CU_DEV_RESOURCE_TYPE_SM ? static_cast<int>(resource.sm.smCount) : 0;
  }

  [[nodiscard]] Cut split(int most_groups, int group_sms) const {
    Cut cut{.groups = std::vector<CUdevResource>(most_groups), .remainder = {}};
    auto count = static_cast<unsigned>(most_groups);
    SENNIT_GREEN(cuDevSmResourceSplitByCount, cut.groups.data(), &count, &card_, &cut.remainder, 0,
                 static_cast<unsigned>(group_sms));
    cut.groups.resize(count);
    return cut;
  }

  // Kept, because the pool reuses its streams, and a second split need not choose the same SMs.
  const Cut& cut_of(int groups) {
    if (const auto found = cuts_.find(groups); found != cuts_.end()) return found->second;
    Cut cut = split(groups, layout_.group_sms);
    const int left = layout_.remainder_sms(groups);
    if (std::ssize(cut.groups) != groups || sms_of(cut.remainder) != left) {
      fail(SENNIT_DEVICE_ERROR,
           "cuDevSmResourceSplitByCount: expected {} groups and {} SMs more, got {} and {}", groups, left,
           cut.groups.size(), sms_of(cut.remainder));
    }
    return cuts_.emplace(groups, std::move(cut)).first->second;
  }

  CUstream green_stream(std::vector<CUdevResource>& resources) {
    CUdevResourceDesc description = nullptr;
    SENNIT_GREEN(cuDevResourceGenerateDesc, &description, resources.data(),
                 static_cast<unsigned>(resources.size()));
    CUgreenCtx context = nullptr;
    SENNIT_GREEN(cuGreenCtxCreate, &context, description, device_, CU_GREEN_CTX_DEFAULT_STREAM);
    CUstream stream = nullptr;
    const CUresult result = green_.cuGreenCtxStreamCreate(&stream, context, CU_STREAM_NON_BLOCKING, 0);
    if (result != CUDA_SUCCESS) green_.cuGreenCtxDestroy(context);
    check(cu_, result, "cuGreenCtxStreamCreate");
    return stream;
  }

  const Driver& cu_;
  GreenDriver green_;
  CUdevice device_ = 0;
  CUcontext primary_ =
      nullptr;  // retained on first use, so that counting SMs costs none of the card's memory
  CUdevResource card_{};
  Layout layout_{};
  std::map<int, Cut> cuts_;
};

}  // namespace

GreenDriver find_green_driver(const Driver& driver) {
  if (driver.version < kOldestGreenDriver) {
    fail(SENNIT_UNSUPPORTED, "the CUDA driver is {}.{}, and partitions need {}.{} or later",
         driver.version / 1000, driver.version % 1000 / 10, kOldestGreenDriver / 1000,
         kOldestGreenDriver % 1000 / 10);
  }
  GreenDriver green{};
#define SENNIT_RESOLVE(name) driver.symbols.resolve(SENNIT_SYMBOL(name), green.name);
  SENNIT_GREEN_FUNCTIONS(SENNIT_RESOLVE)
#undef SENNIT_RESOLVE
  return green;
}

std::unique_ptr<Partitioner> open_partitioner(const Driver& driver, const GreenDriver& green, int index) {
  return std::make_unique<CudaPartitioner>(driver, green, index);
}

}  // namespace sennit::device::cuda
