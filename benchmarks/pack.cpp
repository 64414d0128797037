// Times the pack layer against its budgets, and exits 1 past any. It needs nvcc and Ninja, and no GPU.
//
//   make test && build/venv/sennit_pack_benchmark SCRATCH
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <random>

#include "ops/catalog.h"
#include "ops/mhc/catalog.h"
#include "pack/build/report.h"
#include "pack/runtime/dispatch.h"
#include "pack/table/shape.h"

namespace {

using namespace sennit;
using namespace sennit::pack;

constexpr int kSms = 132;
constexpr int kRows = 100'000;
constexpr int kWidths = 1000;

size_t post_pre() {
  static const size_t op = find_op(catalog(), "mhc.post_pre");
  return op;
}

// An H100 whose driver takes no time.
class IdleGpu final : public device::Device {
 public:
  [[nodiscard]] const device::Properties& properties() const override { return properties_; }
  device::Module load(std::span<const std::byte> /*object*/) override {
    return reinterpret_cast<device::Module>(this);
  }
  device::Kernel kernel(device::Module module, const std::string& /*entry*/,
                        unsigned /*shared_bytes*/) override {
    return reinterpret_cast<device::Kernel>(module);
  }
  void launch(const device::Launch& /*launch*/) override {}
  void zero(void* /*stream*/, void* /*memory*/, size_t /*bytes*/) override {}
  TensorMap map(const device::TiledMatrix& /*matrix*/) override { return {}; }
  int sm_count(void* /*stream*/) override { return kSms; }
  std::shared_ptr<void> barrier_state(void* /*stream*/) override { return nullptr; }
  uint32_t* timeout_flag() override { return nullptr; }
  void check() override {}

 private:
  device::Properties properties_{"idle", "sm_90", kSms, 227 * 1024, INT_MAX};
};

template <class Body>
double median_seconds(Body body) {
  std::array<double, 5> samples{};
  for (double& sample : samples) {
    const auto start = std::chrono::steady_clock::now();
    body();
    sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

bool within(std::string_view what, double value, double budget, std::string_view unit) {
  fmt::print("{:48} {:8.2f} {:2}  (budget {}){}\n", what, value, unit, budget,
             value < budget ? "" : "  OVER");
  return value < budget;
}

std::string big_table() {
  std::string text = "target,sm_count,op,dtype,streams,hidden,tokens,kernel,us\n";
  for (int i = 0; i < kRows; ++i) {
    text += fmt::format("sm_90,{},mhc.post_pre,fp16,4,{},{},mhc_portable_fp16_n4,1.00\n", kSms,
                        8 * (1 + i % kWidths), 1 + 16 * (i / kWidths));
  }
  return text;
}

// Over as many shapes as a few models have, in an order that the branch predictor cannot learn.
double lookup_nanoseconds(device::Device& gpu, Type type) {
  constexpr int kRepeats = 16;
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::vector<Shape> shapes(1 << 14);
  for (Shape& shape : shapes) {
    shape = mhc::shape_of(type, 4, 1024 * static_cast<int64_t>(1 + random() % 7),
                          static_cast<int64_t>(1 + random() % 1600));
  }
  const double seconds = median_seconds([&] {
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      for (const Shape& shape : shapes) dispatch(catalog(), post_pre(), shape, gpu, kSms);
    }
  });
  return 1e9 * seconds / static_cast<double>(kRepeats * shapes.size());
}

bool run(const fs::path& scratch) {
  const std::vector<TargetId> release = parse_targets("release");
  const auto build_release = [&] {
    const Tables tables = read_tables(catalog(), search_path());
    build(catalog(), make_plan(catalog(), release, tables),
          {scratch / "pack", share_folder() / "src", {scratch / "cache"}});
  };
  build_release();
  bool ok = within("a release build with nothing to do", median_seconds(build_release), 2, "s");

  const fs::path table = scratch / "rows.csv";
  write_atomically(table, big_table());
  const auto plan_rows = [&] {
    const Tables tables = read_tables(catalog(), {&table, 1});
    report_plan(catalog(), make_plan(catalog(), release, tables), tables);
  };
  ok &= within("reading, planning and reporting 100,000 rows", median_seconds(plan_rows), 2, "s");

  IdleGpu gpu;
  const auto first_call = [&] {
    reload(catalog(), std::array{scratch / "pack", share_folder() / "tables"});
    dispatch(catalog(), post_pre(), mhc::shape_of(Type::kBFloat16, 4, 7168, 64), gpu, kSms);
  };
  ok &= within("a first lookup, without the driver's part", 1e3 * median_seconds(first_call), 50, "ms");
  ok &= within("a lookup with the shipped tables", lookup_nanoseconds(gpu, Type::kBFloat16), 200, "ns");
  reload(catalog(), std::array{scratch / "pack", table});
  ok &= within("a lookup that finds one of 100,000 rows", lookup_nanoseconds(gpu, Type::kFloat16), 200, "ns");
  return ok;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 2) return run(argv[1]) ? 0 : 1;
  fmt::print(stderr, "usage: {} SCRATCH\n", argv[0]);
  return 2;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
