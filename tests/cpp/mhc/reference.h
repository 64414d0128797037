// The definition of the boundary in double, one token at a time, with the default numbers.
#pragma once

#include <cmath>
#include <numeric>

#include "mhc/problem.h"

namespace sennit::mhc::reference {

using Values = std::vector<double>;

inline constexpr double kEps = 1e-6;

// A token's part of a tensor.
inline Values of_token(Problem& p, const char* name, int64_t token) {
  const Buffer& buffer = p[name];
  Values values(buffer.bytes.size() * 8 / buffer.tensor.dtype.bits / p.shape.tokens);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = buffer[token * std::ssize(values) + i];
  return values;
}

inline double rms(const Values& values, double eps) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return std::sqrt(squares / static_cast<double>(values.size()) + eps);
}

inline Values new_residual(Problem& p, int64_t token) {
  const int64_t n = p.shape.streams;
  const int64_t hidden = p.shape.hidden;
  const Values x = of_token(p, "x", token);
  Values rows;
  for (int64_t j = 0; j < n; ++j) rows.insert(rows.end(), x.begin(), x.end());
  if (p.op == Op::kExpandPre) return rows;
  const Values residual = of_token(p, "residual", token);
  const Values post = of_token(p, "post_mix", token);
  const Values comb = of_token(p, "comb_mix", token);
  for (int64_t k = 0; k < n * hidden; ++k) {
    rows[k] *= post[k / hidden];
    for (int64_t i = 0; i < n; ++i) rows[k] += comb[i * n + k / hidden] * residual[i * hidden + k % hidden];
  }
  return rows;
}

// Part 0 of m is for the pre mix, 1 for the post mix and 2 for the comb mix.
inline Values logits(Problem& p, const Values& rows, int part) {
  const int64_t n = p.shape.streams;
  const Buffer& fn = p["fn"];
  Values m;
  for (int64_t o = part * n; o < (part == 2 ? n * (n + 2) : (part + 1) * n); ++o) {
    double product = 0;
    for (int64_t k = 0; k < std::ssize(rows); ++k) product += fn[o * std::ssize(rows) + k] * rows[k];
    m.push_back(product / rms(rows, kEps) * p["scale"][part] + p["base"][o]);
  }
  return m;
}

inline Values sigmoids(Values m, double factor, double offset) {
  for (double& value : m) value = factor / (1 + std::exp(-value)) + offset;
  return m;
}

inline Values sinkhorn(Values m, int64_t n) {
  const auto divide = [&](int64_t across, int64_t along, double eps) {
    for (int64_t i = 0; i < n; ++i) {
      double sum = eps;
      for (int64_t j = 0; j < n; ++j) sum += m[i * across + j * along];
      for (int64_t j = 0; j < n; ++j) m[i * across + j * along] /= sum;
    }
  };
  for (double& value : m) value = std::exp(value);
  divide(n, 1, 0);
  for (double& value : m) value += kEps;
  for (int iteration = 0; iteration < 20; ++iteration) {
    if (iteration > 0) divide(n, 1, kEps);
    divide(1, n, kEps);
  }
  return m;
}

inline Values y(Problem& p, const Values& rows, const Values& weights) {
  const int64_t hidden = p.shape.hidden;
  Values u(hidden);
  for (int64_t k = 0; k < std::ssize(rows); ++k) u[k % hidden] += weights[k / hidden] * rows[k];
  if (p.args.norm_weight == nullptr) return u;
  const double size = rms(u, kEps);
  const Buffer& weight = p["norm_weight"];
  for (int64_t h = 0; h < hidden; ++h) u[h] *= weight[h] / size;
  return u;
}

}  // namespace sennit::mhc::reference
