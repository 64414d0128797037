// Modules, and the checks of a launch against its code object.
#include <algorithm>
#include <deque>

#include "machine.h"
#include "metadata.h"

namespace sennit::device::hip {
namespace {

struct Module {
  int device;
  const void* image;
};

struct Function {
  int device;
  Value described;
  const void* image;
  size_t image_bytes;
};

auto& modules = *new std::deque<Module>;
auto& functions = *new std::deque<Function>;
std::atomic<int (*)(const HipDoubleLaunch*)> runner;

void require_that(const HipDoubleLaunch& launch, bool holds, const char* what, uint64_t given,
                  uint64_t limit) {
  if (holds) return;
  require(false, std::string(launch.kernel) + ": " + what + ": " + std::to_string(given) + " against " +
                     std::to_string(limit));
}

void check_launch(const HipDoubleLaunch& launch, const Value& kernel, const Model& model) {
  const auto same = [&](const char* what, uint64_t given, uint64_t wanted) {
    require_that(launch, given == wanted, what, given, wanted);
  };
  const auto at_most = [&](const char* what, uint64_t given, uint64_t most) {
    require_that(launch, given <= most, what, given, most);
  };
  // HIP fills the hidden arguments itself. The others it copies from the buffer, whatever its size.
  std::vector<const Value*> arguments;
  for (const Value& argument : kernel[".args"].items) {
    const std::string& kind = argument[".value_kind"].text;
    if (!kind.starts_with("hidden_")) arguments.push_back(&argument);
  }
  same("arguments", 1, arguments.size());
  require((*arguments[0])[".value_kind"].text == "by_value", "the argument is not passed by value");
  same("the argument's offset", 0, (*arguments[0])[".offset"].number);
  same("argument bytes", launch.params_bytes, (*arguments[0])[".size"].number);
  same("lanes", model.wave_size, kernel[".wavefront_size"].number);
  at_most("threads", launch.threads, kernel[".max_flat_workgroup_size"].number);
  at_most("shared bytes", launch.shared_bytes + kernel[".group_segment_fixed_size"].number,
          model.shared_bytes);
  at_most("threads in the grid", uint64_t{launch.blocks} * launch.threads, UINT32_MAX);
  require(launch.blocks > 0 && launch.threads > 0, "the launch is empty");
}

std::string argument_in(void** extra) {
  const auto code = [&](int i) { return reinterpret_cast<uintptr_t>(extra[i]); };
  require(
      extra != nullptr && code(0) == kArgumentBuffer && code(2) == kArgumentBytes && code(4) == kArgumentsEnd,
      "expected the argument as a buffer and its size");
  return {static_cast<const char*>(extra[1]), *static_cast<size_t*>(extra[3])};
}

}  // namespace

extern "C" void hip_double_set_runner(int (*run)(const HipDoubleLaunch*)) { runner = run; }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return serve(__func__, [&] {
    require_no_capture();
    const Model& model = model_of(current_device);
    require(read_metadata(image).machine == model.machine, "not built for " + model.target, kNoBinaryForGpu);
    *module = &modules.emplace_back(Module{current_device, image});
  });
}

// It reads the caller's image again, as HIP may.
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t handle, const char* name) {
  return serve(__func__, [&] {
    const Module& module = *static_cast<Module*>(handle);
    require(module.device == current_device, "the module's device is not current");
    const Metadata metadata = read_metadata(module.image);
    const std::vector<Value>& kernels = metadata.note["amdhsa.kernels"].items;
    const auto found =
        std::ranges::find_if(kernels, [&](const Value& one) { return one[".name"].text == name; });
    require(found != kernels.end(), std::string("no kernel is called ") + name, kNotFound);
    *function = &functions.emplace_back(Function{current_device, *found, module.image, metadata.file_bytes});
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** pointers, void** extra) {
  Work now;
  const hipError_t result = serve(__func__, [&] {
    const Function& function = *static_cast<Function*>(handle);
    const Model& model = model_of(current_device);
    require(function.device == current_device, "the kernel's device is not current");
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && pointers == nullptr,
            "the double serves one dimension and one buffer");
    const std::string argument = argument_in(extra);
    const HipDoubleLaunch launch{.kernel = function.described[".name"].text.c_str(),
                                 .target = model.name.c_str(),
                                 .wave_size = model.wave_size,
                                 .blocks = blocks,
                                 .threads = threads,
                                 .shared_bytes = shared_bytes,
                                 .params = nullptr,
                                 .params_bytes = argument.size(),
                                 .cus = cus_of(stream),
                                 .stream = stream,
                                 .object = function.image,
                                 .object_bytes = function.image_bytes};
    check_launch(launch, function.described, model);
    now = submit(stream, [launch = launch, argument]() mutable {
      launch.params = argument.data();
      const auto run = runner.load();
      return run == nullptr || run(&launch) == 0;
    });
  });
  if (!now || now()) return result;
  return serve(__func__, [] { require(false, "the runner failed", kLaunchFailure); });
}

}  // namespace sennit::device::hip
