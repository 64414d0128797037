// Shares a call's work among threads.
#include "ops/gemm/cpu/run.h"

#include <memory>

#include "device/cpu/tasks.h"
#include "ops/gemm/cpu/tasks.h"

namespace sennit::gemm {
namespace {

constexpr double kMultiplyAddsPerThread = 1 << 21;  // they take about as long as starting one

auto* kernel_for([[maybe_unused]] device::CpuIsa isa) {
#ifdef __x86_64__
  if (isa >= device::CpuIsa::kAvx2) return cpu::multiply_patch_avx2;
#endif
  return cpu::multiply_patch_plain;
}

int64_t patches_down(const ProductParams& p) { return ceil_div(p.batch_rows(), cpu::kPatchRows); }

int64_t patches_across(const ProductParams& p) { return ceil_div(p.n, cpu::kPatchColumns); }

int64_t patches(const ProductParams& p) { return p.batches * patches_down(p) * patches_across(p); }

int threads_for(const ProductParams& p, int available) {
  const double rows = p.batch_rows() + cpu::kTileRows;  // widening b costs a tile's rows
  const double work = rows * p.batches * p.n * (p.k + 1.0);
  const double wanted = std::min(work / kMultiplyAddsPerThread, static_cast<double>(patches(p)));
  return static_cast<int>(std::clamp<double>(wanted, 1, available));
}

}  // namespace

void run_on_cpu(std::span<const ProductParams> products, const device::CpuStream& stream,
                device::CpuIsa isa) {
  auto* const multiply_patch = kernel_for(isa);
  int most_threads = 1;
  for (const ProductParams& p : products)
    most_threads = std::max(most_threads, threads_for(p, stream.threads()));
  const auto scratch = std::make_unique_for_overwrite<cpu::Scratch[]>(most_threads);

  for (const ProductParams& p : products) {
    device::Largest amax;
    share(stream, threads_for(p, stream.threads()), patches(p), [&](int thread, int64_t i) {
      const int64_t strip = i / patches_down(p);
      const cpu::Corner corner{.batch = static_cast<int>(strip / patches_across(p)),
                               .row = static_cast<int>(i % patches_down(p) * cpu::kPatchRows),
                               .column = static_cast<int>(strip % patches_across(p) * cpu::kPatchColumns)};
      amax.offer(multiply_patch(p, corner, scratch[thread]));
    });
    if (p.amax != nullptr) *p.amax = amax.value();
  }
}

}  // namespace sennit::gemm
