// What `dispatch` keeps: for each device and op a route, and the kernels loaded so far.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>

#include "pack/runtime/dispatch.h"
#include "pack/runtime/installation.h"
#include "pack/runtime/loaded_code.h"

namespace sennit::pack {

// Appends each call that fell to the heuristic, once. While it is on, such calls take a lock.
class MissLog {
 public:
  MissLog(const Catalog& catalog, const fs::path& path);
  void note(const RowKey& call);

 private:
  const Catalog& catalog_;
  fs::path path_;
  std::mutex mutex_;
  std::set<RowKey> noted_;
};

// Everything that a lookup reads is published once through an atomic pointer and never changes after.
class Dispatcher {
 public:
  // `miss_log` may be empty. `code` and the devices must outlive the dispatcher.
  Dispatcher(const Catalog& catalog, std::span<const fs::path> places, LoadedCode& code,
             const fs::path& miss_log = {});

  [[nodiscard]] const Installation& installation() const { return installation_; }

  LoadedKernel find(size_t op, const Shape& shape, device::Device& device, int sm_count);
  LoadedKernel find_forced(size_t op, size_t kernel, const Shape& shape, device::Device& device);
  std::vector<LoadedKernel> load_all(size_t op, device::Device& device);

 private:
  struct Binding {
    device::Device* device;
    Route route;
    std::vector<std::atomic<device::Kernel>> handles;
    Binding* next;  // the same op on another device
  };

  Binding& binding(size_t op, device::Device& device);
  LoadedKernel loaded(size_t op, Binding& binding, size_t kernel);
  device::Kernel load(const Binding& binding, const PackedObject& object, const KernelSpec& spec);

  Installation installation_;
  LoadedCode& code_;
  std::optional<MissLog> misses_;
  std::vector<std::atomic<Binding*>> first_binding_;  // for each op

  std::mutex mutex_;  // for first uses, and all below
  std::vector<std::unique_ptr<Binding>> bindings_;
  std::map<std::pair<device::Device*, const PackedObject*>, device::Module> verified_;
};

}  // namespace sennit::pack
