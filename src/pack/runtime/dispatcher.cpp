#include "pack/runtime/dispatcher.h"

#include <cstdio>

#include "core/status.h"
#include "pack/table/shape.h"

namespace sennit::pack {

// Every process writes the header, so that logs from different versions can share a file.
MissLog::MissLog(const Catalog& catalog, const fs::path& path)
    : catalog_(catalog), path_(fs::absolute(path)) {
  append(path_, calls_header(catalog_));
}

void MissLog::note(const RowKey& call) {
  constexpr size_t kMostNoted = 100'000;
  const std::lock_guard lock(mutex_);
  if (noted_.size() < kMostNoted && noted_.insert(call).second) append(path_, calls_line(catalog_, call));
}

Dispatcher::Dispatcher(const Catalog& catalog, std::span<const fs::path> places, LoadedCode& code,
                       const fs::path& miss_log)
    : installation_(catalog, places), code_(code), first_binding_(catalog.size()) {
  if (!miss_log.empty()) misses_.emplace(catalog, miss_log);
}

Dispatcher::Binding& Dispatcher::binding(size_t op, device::Device& device) {
  const auto search = [&] {
    Binding* found = first_binding_.at(op).load(std::memory_order_acquire);
    while (found != nullptr && found->device != &device) found = found->next;
    return found;
  };
  if (Binding* found = search()) return *found;
  const std::lock_guard lock(mutex_);
  if (Binding* found = search()) return *found;
  Route route = installation_.route(op, device.properties());
  for (const std::string& why : route.passed_over) {
    const std::string warning =
        fmt::format("sennit: {}. Using {} instead.\n", why, route.pack->folder.string());
    (void)std::fputs(warning.c_str(), stderr);
  }
  std::vector<std::atomic<device::Kernel>> handles(route.objects.size());
  Binding& made = *bindings_.emplace_back(
      std::make_unique<Binding>(Binding{&device, std::move(route), std::move(handles), first_binding_[op]}));
  first_binding_[op].store(&made, std::memory_order_release);
  return made;
}

device::Kernel Dispatcher::load(const Binding& binding, const PackedObject& object, const KernelSpec& spec) {
  device::Device& device = *binding.device;
  device::Module& module = verified_[{&device, &object}];
  try {
    if (module == nullptr) module = code_.module(device, object.sha256, read_verified(binding.route, object));
    return code_.kernel(device, module, spec);
  } catch (const Error& error) {
    const std::string newer = how_newer_than_driver(binding.route, device.properties());
    if (error.status() != SENNIT_DEVICE_ERROR || newer.empty()) throw;
    fail(error.status(), "{}; {} may be too new for the driver: {}", error.what(),
         binding.route.pack->folder.string(), newer);
  }
}

LoadedKernel Dispatcher::loaded(size_t op, Binding& binding, size_t kernel) {
  const KernelSpec& spec = installation_.catalog()[op].kernels[kernel];
  std::atomic<device::Kernel>& handle = binding.handles[kernel];
  if (device::Kernel ready = handle.load(std::memory_order_acquire)) return {&spec, ready};
  const std::lock_guard lock(mutex_);
  if (handle == nullptr) handle = load(binding, *binding.route.objects[kernel], spec);
  return {&spec, handle};
}

LoadedKernel Dispatcher::find(size_t op, const Shape& shape, device::Device& device, int sm_count) {
  Binding& bound = binding(op, device);
  const Route& route = bound.route;
  const std::optional<Choice> choice = route.selector.choose(shape, sm_count);
  if (!choice) {
    const OpSpec& spec = installation_.catalog()[op];
    fail(SENNIT_UNSUPPORTED, "{}: {} has no {} kernel for {}; `sennit explain` says why", spec.name,
         route.pack->folder.string(), route.target->id.name(), format_shape(spec, shape));
  }
  if (misses_ && choice->row == nullptr) misses_->note({route.target->id.target, sm_count, op, shape});
  return loaded(op, bound, choice->kernel);
}

LoadedKernel Dispatcher::find_forced(size_t op, size_t kernel, const Shape& shape, device::Device& device) {
  Binding& bound = binding(op, device);
  const std::string reason = bound.route.selector.why_not_run(kernel, shape);
  if (!reason.empty()) fail(SENNIT_UNSUPPORTED, "the forced kernel {}", reason);
  return loaded(op, bound, kernel);
}

std::vector<LoadedKernel> Dispatcher::load_all(size_t op, device::Device& device) {
  Binding& bound = binding(op, device);
  std::vector<LoadedKernel> kernels;
  for (size_t kernel = 0; kernel < bound.handles.size(); ++kernel) {
    if (bound.route.objects[kernel] != nullptr) kernels.push_back(loaded(op, bound, kernel));
  }
  return kernels;
}

}  // namespace sennit::pack
