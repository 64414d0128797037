#include "ops/catalog.h"

#include <map>

#include "core/status.h"

namespace sennit {
namespace {

constinit const Listing* last_listing = nullptr;

}  // namespace

Listing::Listing() noexcept : previous_(std::exchange(last_listing, this)) {}

const pack::Catalog& catalog() {
  // Never destroyed: another thread may launch while the process exits.
  static const pack::Catalog* const ops = [] {
    std::map<std::string, std::pair<const Listing*, pack::OpSpec>> by_name;  // not in the linker's order
    for (const Listing* listing = last_listing; listing != nullptr; listing = listing->previous_) {
      pack::OpSpec spec = listing->describe();
      const std::string name = spec.name;
      if (!by_name.try_emplace(name, listing, std::move(spec)).second)
        fail(SENNIT_INTERNAL_ERROR, "two ops are named {}", name);
    }
    auto* all = new pack::Catalog;
    for (auto& [name, op] : by_name) {
      op.first->index_ = all->size();
      all->push_back(std::move(op.second));
    }
    return all;
  }();
  return *ops;
}

std::vector<pack::LoadedKernel> Listing::load_all(device::Device& gpu) const {
  const pack::Catalog& ops = catalog();  // which sets index_
  return pack::load_all(ops, index_, gpu);
}

std::pair<pack::LoadedKernel, size_t> Listing::dispatch(const pack::Shape& shape, device::Device& gpu,
                                                        int sm_count) const {
  const pack::Catalog& ops = catalog();
  const pack::LoadedKernel kernel = pack::dispatch(ops, index_, shape, gpu, sm_count);
  return {kernel, kernel.spec - ops[index_].kernels.data()};
}

}  // namespace sennit
