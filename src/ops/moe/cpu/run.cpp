// The experts on the CPU: one at a time, each with two GEMMs that share their work among the threads.
#include "ops/moe/cpu/run.h"

#include <span>
#include <vector>

#include "core/simd_convert.h"
#include "device/cpu/tasks.h"
#include "ops/gemm/cpu/run.h"
#include "ops/grouped/cpu/run.h"
#include "ops/quantize/cpu/run.h"

namespace sennit::moe {
namespace {

constexpr int64_t kValuesPerTask = 1 << 15;  // they take about as long as starting a thread
constexpr size_t kMostRows = 1024;  // of an expert at once, which bounds the memory beside the workspace

// Some rows of an operand, side by side.
struct Gathered {
  std::vector<uint8_t> bytes;
  std::vector<float> scales;
  Operand operand;
};

class Experts {
 public:
  Experts(const ExpertsParams& p, const device::CpuStream& stream, device::CpuIsa isa)
      : p_(p), stream_(stream), isa_(isa) {}

  void run() const {
    if (p_.cast_x.x != nullptr) quantize::run_on_cpu(p_.cast_x, stream_, isa_);
    std::vector<std::vector<int>> slots(p_.groups());
    for (int slot = 0; slot < p_.slots(); ++slot) {
      const int group = p_.group_at(slot / p_.token_slots(), slot % p_.token_slots());
      if (group != kSkipped) slots[group].push_back(slot);
    }
    for (int group = 0; group < p_.groups(); ++group) {
      const std::span<const int> own = slots[group];
      for (size_t first = 0; first < own.size(); first += kMostRows)
        run_expert(group, own.subspan(first, std::min(kMostRows, own.size() - first)));
    }
    if (p_.out == nullptr) return write_term_shares();
    for_each_row(p_.tokens, int64_t{p_.hidden} * (p_.token_slots() + 1),
                 [&](int64_t token) { sum(static_cast<int>(token)); });
  }

 private:
  void for_each_row(int64_t rows, int64_t row_values, const auto& use) const {
    share_in_steps(stream_, rows, ceil_div(kValuesPerTask, row_values), use);
  }

  void run_expert(int group, std::span<const int> slots) const {
    const Weights& weights = p_.weights_of(group);
    const int rows = static_cast<int>(slots.size());
    const int64_t width = weights.width;
    const auto multiply = [&](const Operand& a, const Operand& b, int n, int k, void* out, Type type) {
      const gemm::ProductParams product =
          grouped::product_of({a, b, nullptr, out, 1, rows, n, k, type}, p_.index_of(group), 0, rows);
      gemm::run_on_cpu({&product, 1}, stream_, isa_);
    };

    std::vector<float> gate_up(rows * width * 2);
    multiply(gather(slots).operand, weights.gate_up, 2 * weights.width, p_.hidden, gate_up.data(),
             Type::kFloat32);
    std::vector<float> h(rows * width);
    for_each_row(rows, width, [&](int64_t row) {
      const float* gate = &gate_up[row * width * 2];
      for (int64_t i = 0; i < width; ++i) h[row * width + i] = swiglu(gate[i], gate[width + i], p_.limit);
    });

    // Each expert takes the workspace's first rows.
    quantize::QuantizeParams cast = p_.cast_h;
    cast.x = h.data();
    cast.type = Type::kFloat32;
    cast.rows = rows;
    cast.columns = width;
    quantize::run_on_cpu(cast, stream_, isa_);
    Operand cast_h = p_.h;
    cast_h.line_stride = width;

    const int64_t hidden = p_.hidden;
    std::vector<uint16_t> results(rows * hidden);
    multiply(cast_h, weights.down, p_.hidden, weights.width, results.data(), Type::kBFloat16);
    for (int row = 0; row < rows; ++row)
      std::copy_n(&results[row * hidden], hidden, p_.results + slots[row] * hidden);
  }

  [[nodiscard]] Gathered gather(std::span<const int> slots) const {
    const int depth_log2 = p_.x.format.block.depth_log2;
    Gathered rows{{}, {}, p_.x};
    for (const int slot : slots) {
      const int token = slot / p_.token_slots();
      rows.bytes.insert(rows.bytes.end(), p_.x.line(token), p_.x.line(token) + p_.hidden);
      for (int k = 0; k < p_.hidden; k += 1 << depth_log2) rows.scales.push_back(p_.x.scales_of(token).at(k));
    }
    rows.operand.data = rows.bytes.data();
    rows.operand.scales = rows.scales.data();
    rows.operand.scale_depth_stride = 1;
    rows.operand.scale_line_stride = std::ssize(rows.scales) / std::ssize(slots);
    rows.operand.format = {Type::kFloat32, {0, depth_log2}};
    return rows;
  }

  void write_term_shares() const {
    for (int slot = 0; slot < p_.slots(); ++slot) {
      const int token = slot / p_.token_slots();
      const int place = slot % p_.token_slots();
      p_.term_shares[slot] = p_.group_at(token, place) == kSkipped ? 0 : p_.share_at(token, place);
    }
  }

  void sum(int token) const {
    for (int left = 0; left < p_.hidden; left += kSumColumns) {
      const int count = std::min(kSumColumns, p_.hidden - left);
      float sums[kSumColumns]{};
      for (int place = 0; place < p_.token_slots(); ++place) {
        if (p_.group_at(token, place) == kSkipped) continue;
        const uint16_t* result = p_.results + (int64_t{token} * p_.token_slots() + place) * p_.hidden + left;
        const float share = p_.share_at(token, place);
        for (int i = 0; i < count; ++i)
          sums[i] = __builtin_fmaf(share, static_cast<float>(bits_as<BFloat16>(result[i])), sums[i]);
      }
      const int64_t first = int64_t{token} * p_.hidden + left;
      const auto store = [&]<class T>(T* out) { simd::convert<simd::Plain>(sums, count, 1.0F, out + first); };
      if (p_.out_type == Type::kBFloat16) store(static_cast<BFloat16*>(p_.out));
      if (p_.out_type == Type::kFloat16) store(static_cast<Float16*>(p_.out));
      if (p_.out_type == Type::kFloat32) store(static_cast<float*>(p_.out));
    }
  }

  const ExpertsParams& p_;
  const device::CpuStream& stream_;
  device::CpuIsa isa_;
};

}  // namespace

void run_on_cpu(const ExpertsParams& params, const device::CpuStream& stream, device::CpuIsa isa) {
  Experts(params, stream, isa).run();
}

}  // namespace sennit::moe
