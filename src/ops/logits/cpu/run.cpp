// A router's product on the CPU.
#include "ops/logits/cpu/run.h"

#include <array>
#include <numeric>

#include "core/formats.h"
#include "device/cpu/tasks.h"

namespace sennit::logits {
namespace {

constexpr int kProductsPerTask = 1 << 18;  // they take about as long as starting a thread

float widened(uint16_t bits) { return static_cast<float>(bits_as<BFloat16>(bits)); }

// With sums side by side, which the compiler can keep in one vector.
float dot(const uint16_t* a, const uint16_t* b, int count) {
  std::array<float, kRun> sums{};
  for (int first = 0; first < count; first += kRun) {
    for (int i = 0; i < kRun; ++i) sums[i] += widened(a[first + i]) * widened(b[first + i]);
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

}  // namespace

void run_on_cpu(const LogitsParams& p, const device::CpuStream& stream) {
  share_in_steps(stream, int64_t{p.tokens} * p.experts, ceil_div(kProductsPerTask, p.hidden), [&](int64_t i) {
    p.out[i] = dot(p.x + i / p.experts * p.hidden, p.weight + i % p.experts * p.hidden, p.hidden);
  });
}

}  // namespace sennit::logits
