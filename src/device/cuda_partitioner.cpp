#include "device/cuda_partitioner.h"

#include "core/status.h"
#include "device/cuda_scopes.h"

#define SENNIT_GREEN(name, ...) check(cu_, green_.name(__VA_ARGS__), #name)

namespace sennit::device::cuda {
namespace {

constexpr int kOldestGreenDriver = 12050;  // for cuGreenCtxStreamCreate

// The driver promises disjoint sets only within one split, and combines only the pieces of one. So the card
// is split once, as finely as it can be while each piece can still run a thread-block cluster.
class CudaPartitioner final : public Partitioner {
 public:
  CudaPartitioner(const Driver& driver, const GreenDriver& green, int index) : cu_(driver), green_(green) {
    const RelaxedCapture relaxed(cu_);
    SENNIT_CU(cu_, cuDeviceGet, &device_, index);
    CUdevResource card{};
    SENNIT_GREEN(cuDeviceGetDevResource, device_, &card, CU_DEV_RESOURCE_TYPE_SM);
    constexpr unsigned kFewestSms = 1;  // the driver rounds it up to its own least
    unsigned count = card.sm.smCount;
    groups_.resize(count);
    CUdevResource remainder{};
    SENNIT_GREEN(cuDevSmResourceSplitByCount, groups_.data(), &count, &card, &remainder, 0, kFewestSms);
    groups_.resize(count);
    has_remainder_ = remainder.type == CU_DEV_RESOURCE_TYPE_SM && remainder.sm.smCount > 0;
    if (has_remainder_) groups_.push_back(remainder);
  }

  [[nodiscard]] bool ends_scattered() const override { return has_remainder_; }

  [[nodiscard]] std::vector<int> group_sizes() const override {
    std::vector<int> sizes;
    sizes.reserve(groups_.size());
    for (const CUdevResource& group : groups_) sizes.push_back(static_cast<int>(group.sm.smCount));
    return sizes;
  }

  void* make_stream(const std::vector<int>& groups) override {
    const RelaxedCapture relaxed(cu_);
    std::vector<CUdevResource> chosen;
    chosen.reserve(groups.size());
    for (const int group : groups) chosen.push_back(groups_[group]);
    CUdevResourceDesc description = nullptr;
    SENNIT_GREEN(cuDevResourceGenerateDesc, &description, chosen.data(),
                 static_cast<unsigned>(chosen.size()));
    CUgreenCtx context = nullptr;
    SENNIT_GREEN(cuGreenCtxCreate, &context, description, device_, CU_GREEN_CTX_DEFAULT_STREAM);
    CUstream stream = nullptr;
    const CUresult result = green_.cuGreenCtxStreamCreate(&stream, context, CU_STREAM_NON_BLOCKING, 0);
    if (result != CUDA_SUCCESS) green_.cuGreenCtxDestroy(context);
    check(cu_, result, "cuGreenCtxStreamCreate");
    return stream;
  }

 private:
  const Driver& cu_;
  GreenDriver green_;
  CUdevice device_ = 0;
  std::vector<CUdevResource> groups_;
  bool has_remainder_ = false;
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
