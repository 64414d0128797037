// The backward pass on the CPU. Threads first take blocks of tokens, for the gradients that belong to a
// token, and then panels of columns, for those of the weights. No sum's order depends on the threads.
#include "ops/mhc_backward/cpu/run.h"

#include <atomic>
#include <vector>

#include "ops/mhc/cpu/run.h"
#include "ops/mhc_backward/cpu/routines.h"
#include "ops/mhc_backward/token.h"

namespace sennit::mhc::backward {
namespace {

constexpr int kN = kMaxStreams;
constexpr int kPanel = 256;     // columns: four streams' rows of fn for them stay in L1
constexpr int kRunTokens = 32;  // summed on their own before they join a total, which keeps its error small
constexpr int64_t kFactorsStride = sizeof(Factors<kN>) / sizeof(float);

struct Panel {
  int start;
  int columns;
};

// What the first phase leaves for the second. Both are empty for post.
struct Ledger {
  std::vector<Factors<kN>> factors;
  std::vector<Shares<kN>> shares;
};

// One thread's work and its scratch memory.
class Worker {
 public:
  Worker(const Gradients& g, const Routines& routines, Ledger& ledger)
      : g_(g), p_(g.call), n_(g.call.streams), run_(routines), ledger_(ledger), forward_(1) {}

  void differentiate_tokens(int first, int count) {
    if (p_.fn != nullptr) {
      run_.project(p_, first, count, forward_);
      for (int t = 0; t < count; ++t) find_factors(first + t, t);
    }
    if (!g_.wants_rows()) return;
    std::memset(mix_dots_, 0, sizeof mix_dots_[0] * count);
    for (int index = 0; index * kPanel < p_.hidden; ++index) {
      start_row_gradients(first, count, panel(index));
      for (int t = 0; t < count; ++t) {
        if (p_.fn != nullptr) add_norm_terms(first + t, panel(index), row_gradients_[t]);
        unmix(first + t, panel(index), row_gradients_[t], mix_dots_[t]);
      }
    }
    for (int t = 0; t < count && g_.wants_mixes(); ++t) store_mixes(first + t, mix_dots_[t]);
  }

  void differentiate_fn(int stream, int index) {
    const Panel at = panel(index);
    std::memset(totals_, 0, sizeof totals_[0] * p_.outputs);
    for (int first = 0; first < p_.tokens; first += kRunTokens) {
      const int count = std::min(kRunTokens, p_.tokens - first);
      for (int t = 0; t < count; ++t) widen(p_.rows(), int64_t{first + t} * n_ + stream, at, rows_[t]);
      run_.add_product({totals_[0], kPanel, ledger_.factors[first].products, 1, kFactorsStride, rows_[0],
                        kPanel, p_.outputs, count, at.columns});
    }
    for (int o = 0; o < p_.outputs; ++o) {
      std::copy_n(totals_[o], at.columns, g_.fn + (int64_t{o} * n_ + stream) * p_.hidden + at.start);
    }
  }

  void differentiate_norm_weight(int index) {
    const Panel at = panel(index);
    double totals[kPanel]{};
    for (int64_t token = 0; token < p_.tokens && g_.y != nullptr; ++token) {
      const Factors<kN>& factors = ledger_.factors[token];
      load_rows(p_.rows(), token, at);
      const float* u = collapse(factors, at);
      widen(g_.y, token, at, rows_[n_]);
      for (int c = 0; c < at.columns; ++c) totals[c] += factors.upstream * u[c] * rows_[n_][c];
    }
    std::copy_n(totals, at.columns, totals_[0]);
    run_.narrow(p_.norm_type, totals_[0], at.columns, g_.norm_weight, at.start);
  }

 private:
  using Rows = float[kN][kPanel];
  using MixDots = double[kN + 1][kN];  // comb_mix, then post_mix

  [[nodiscard]] Panel panel(int index) const {
    return {index * kPanel, std::min(kPanel, p_.hidden - index * kPanel)};
  }

  // Zeros if there is no tensor.
  void widen(const void* tensor, int64_t row, Panel at, float* to) const {
    if (tensor != nullptr) return run_.widen(p_.type, tensor, row * p_.hidden + at.start, at.columns, to);
    std::fill_n(to, at.columns, 0.0F);
  }

  void narrow(const float* from, Panel at, void* tensor, int64_t row) const {
    run_.narrow(p_.type, from, at.columns, tensor, row * p_.hidden + at.start);
  }

  void load_rows(const void* tensor, int64_t token, Panel at) {
    for (int j = 0; j < n_; ++j) widen(tensor, token * n_ + j, at, rows_[j]);
  }

  // R, and after it g.
  void load_rows_and_upstream(int64_t token, Panel at) {
    load_rows(p_.rows(), token, at);
    widen(g_.y, token, at, rows_[n_]);
    if (p_.norm_weight == nullptr) return;
    run_.widen(p_.norm_type, p_.norm_weight, at.start, at.columns, combined_);
    run_.multiply(combined_, at.columns, rows_[n_]);
  }

  const float* combine(const float* weights, const float* rows, Panel at) {
    std::fill_n(combined_, at.columns, 0.0F);
    run_.add_product({combined_, 0, weights, 0, 1, rows, kPanel, 1, n_, at.columns});
    return combined_;
  }

  const float* collapse(const Factors<kN>& factors, Panel at) {
    return combine(factors.weights, rows_[0], at);
  }

  void find_factors(int token, int slot) {
    std::copy_n(forward_.products[slot], p_.outputs, token_.sums.products);
    token_.sums.squares = static_cast<float>(forward_.squares[slot]);
    const float factor = projection_factor(p_, token_.sums.squares);
    for (int o = 0; o < std::max(p_.outputs, kN); ++o)
      token_.recompute_entry(p_, token, factor, Affine(p_, o));
    if (g_.y != nullptr) measure_collapsed(token);
    token_.differentiate_gates(g_, token);
    if (n_ <= kFewStreams) {
      token_.differentiate_comb<kFewStreams>(g_, token);
    } else {
      token_.differentiate_comb(g_, token);
    }
    token_.differentiate_logits(p_);
    ledger_.factors[token] = token_.factors;
    ledger_.shares[token] = token_.shares;
  }

  void measure_collapsed(int token) {
    double squares = 0;
    double dots[kN]{};
    double upstream[kN]{};
    for (int index = 0; index * kPanel < p_.hidden; ++index) {
      const Panel at = panel(index);
      load_rows_and_upstream(token, at);
      const float* u = collapse(token_.factors, at);
      squares += run_.dot(u, u, at.columns);
      for (int j = 0; j < n_; ++j) {
        dots[j] += run_.dot(u, rows_[j], at.columns);
        upstream[j] += run_.dot(rows_[n_], rows_[j], at.columns);
      }
    }
    token_.collapsed_squares = static_cast<float>(squares);
    std::copy_n(dots, n_, token_.collapsed_dots);
    std::copy_n(upstream, n_, token_.sums.upstream);
  }

  // The terms of params.h's formula that do not need R.
  void start_row_gradients(int first, int count, Panel at) {
    for (int j = 0; j < n_; ++j) {
      for (int t = 0; t < count; ++t) {
        widen(g_.new_residual, int64_t{first + t} * n_ + j, at, row_gradients_[t][j]);
      }
      if (p_.fn == nullptr) continue;
      run_.add_product({row_gradients_[0][j], kN * kPanel, ledger_.factors[first].products, kFactorsStride, 1,
                        p_.fn + j * p_.hidden + at.start, n_ * p_.hidden, count, p_.outputs, at.columns});
    }
  }

  // The others, as a matrix that is applied to R and g.
  void add_norm_terms(int token, Panel at, Rows& gradient) {
    const Factors<kN>& f = ledger_.factors[token];
    float matrix[kN][kN + 1];
    for (int j = 0; j < n_; ++j) {
      for (int i = 0; i < n_; ++i) matrix[j][i] = f.weights[j] * f.collapsed * f.weights[i];
      matrix[j][j] += f.rows;
      matrix[j][n_] = f.weights[j] * f.upstream;
    }
    load_rows_and_upstream(token, at);
    run_.add_product({gradient[0], kPanel, matrix[0], kN + 1, 1, rows_[0], kPanel, n_, n_ + 1, at.columns});
  }

  // Step 1, backwards.
  void unmix(int64_t token, Panel at, const Rows& gradient, MixDots& dots) {
    static constexpr float kOnes[kN]{1, 1, 1, 1, 1, 1, 1, 1};
    const bool mixing = p_.source == Source::kMix;
    if (g_.x != nullptr)
      narrow(combine(mixing ? p_.post_mix + token * n_ : kOnes, gradient[0], at), at, g_.x, token);
    for (int i = 0; i < n_ && g_.residual != nullptr; ++i) {
      const int64_t row = token * n_ + i;
      narrow(mixing ? combine(p_.comb_mix + row * n_, gradient[0], at) : gradient[i], at, g_.residual, row);
    }
    if (!g_.wants_mixes()) return;
    load_rows(p_.residual, token, at);
    widen(p_.x, token, at, rows_[n_]);
    for (int i = 0; i <= n_; ++i) {
      for (int j = 0; j < n_; ++j) dots[i][j] += run_.dot(rows_[i], gradient[j], at.columns);
    }
  }

  void store_mixes(int64_t token, const MixDots& dots) const {
    if (g_.post_mix != nullptr) std::copy_n(dots[n_], n_, g_.post_mix + token * n_);
    for (int i = 0; i < n_ && g_.comb_mix != nullptr; ++i) {
      std::copy_n(dots[i], n_, g_.comb_mix + (token * n_ + i) * n_);
    }
  }

  const Gradients& g_;
  const mhc::Params& p_;
  int n_;
  const Routines& run_;
  Ledger& ledger_;

  cpu::Scratch forward_;
  Token<kN> token_{};
  MixDots mix_dots_[cpu::kBlockTokens];
  alignas(64) Rows row_gradients_[cpu::kBlockTokens];
  alignas(64) float rows_[kRunTokens][kPanel];
  alignas(64) float totals_[kOutputsOf<kN>][kPanel];
  alignas(64) float combined_[kPanel];
};

void add_up_shares(const Gradients& g, const Ledger& ledger) {
  const int scales = g.call.outputs == g.call.streams ? 1 : 3;
  double base[kOutputsOf<kN>]{};
  double scale[3]{};
  for (const Shares<kN>& shares : ledger.shares) {
    for (int o = 0; o < g.call.outputs; ++o) base[o] += shares.base[o];
    for (int s = 0; s < scales; ++s) scale[s] += shares.scale[s];
  }
  if (g.base != nullptr) std::copy_n(base, g.call.outputs, g.base);
  if (g.scale != nullptr) std::copy_n(scale, scales, g.scale);
}

const Routines& routines_for([[maybe_unused]] device::CpuIsa isa) {
#ifdef __x86_64__
  if (isa >= device::CpuIsa::kAvx2) return avx2_routines();
#endif
  return plain_routines();
}

}  // namespace

void run_on_cpu(const Gradients& g, const device::CpuStream& stream, device::CpuIsa isa) {
  const mhc::Params& p = g.call;
  const size_t kept = p.fn != nullptr ? p.tokens : 0;
  Ledger ledger{std::vector<Factors<kN>>(kept), std::vector<Shares<kN>>(kept)};
  const int threads = threads_for(p, stream.threads());
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) workers.emplace_back(g, routines_for(isa), ledger);

  const auto share_out = [&](int tasks, const auto& run_task) {
    std::atomic<int> next = 0;
    stream.parallel_for(std::min(threads, tasks), [&](int thread) {
      for (int task = next++; task < tasks; task = next++) run_task(workers[thread], task);
    });
  };
  const int block = std::min(cpu::kBlockTokens, ceil_div(p.tokens, threads));
  share_out(ceil_div(p.tokens, block), [&](Worker& worker, int task) {
    worker.differentiate_tokens(task * block, std::min(block, p.tokens - task * block));
  });
  add_up_shares(g, ledger);
  if (!g.wants_weights()) return;
  const int panels = ceil_div(p.hidden, kPanel);
  share_out((p.streams + 1) * panels, [&](Worker& worker, int task) {
    if (task < panels && g.norm_weight != nullptr) worker.differentiate_norm_weight(task);
    if (task >= panels && g.fn != nullptr) worker.differentiate_fn(task / panels - 1, task % panels);
  });
}

}  // namespace sennit::mhc::backward
