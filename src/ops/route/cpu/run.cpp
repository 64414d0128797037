// The routing on the CPU.
#include "ops/route/cpu/run.h"

#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "core/formats.h"
#include "device/cpu/tasks.h"

namespace sennit::route {
namespace {

constexpr int kScoresPerTask = 1 << 13;  // they take about as long as starting a thread

float bias_of(const RouteParams& p, int expert) {
  return p.bias != nullptr ? read_wide(p.bias, p.bias_type, expert) : 0;
}

void score_token(const RouteParams& p, int64_t token, std::span<float> scores) {
  for (int i = 0; i < p.experts; ++i) scores[i] = read_wide(p.logits, p.logit_type, token * p.experts + i);
  Softmax softmax{-INFINITY, 0};
  if (p.scoring == Scoring::kSoftmax) {
    for (const float logit : scores) softmax.largest = std::fmax(softmax.largest, logit);
    double sum = 0;
    for (const float logit : scores) sum += std::exp(logit - softmax.largest);
    softmax.sum = static_cast<float>(sum);
  }
  for (int i = 0; i < p.experts; ++i)
    scores[i] = unless_nan(score_of(p.scoring, scores[i], softmax), bias_of(p, i));
}

void choose(const RouteParams& p, std::span<const float> scores, std::span<int64_t> ids) {
  std::array<uint32_t, kMostExperts> keys;  // NOLINT(*member-init)
  for (int i = 0; i < p.experts; ++i) keys[i] = key_of(scores[i] + bias_of(p, i));
  for (int64_t& id : ids) {
    id = std::max_element(keys.begin(), keys.begin() + p.experts) - keys.begin();
    keys[id] = kNoKey;
  }
}

void route_token(const RouteParams& p, int64_t token) {
  std::array<float, kMostExperts> all_scores;  // NOLINT(*member-init)
  std::array<int64_t, kMostTopK> all_ids{};
  const std::span scores = std::span(all_scores).first(p.experts);
  const std::span ids = std::span(all_ids).first(p.top_k);
  const int64_t first = token * p.top_k;
  if (p.padding != nullptr && p.padding[token] != 0) {
    for (int i = 0; i < p.top_k; ++i) p.ids.set(first + i, kPaddingId);
    std::fill_n(p.shares + first, p.top_k, 0.0F);
    return;
  }
  score_token(p, token, scores);
  if (p.given.data == nullptr) choose(p, scores, ids);
  for (int i = 0; p.given.data != nullptr && i < p.top_k; ++i) ids[i] = p.given.at(first + i);

  const auto score = [&](int64_t id) { return id >= 0 && id < p.experts ? scores[id] : 0; };
  const float sum =
      std::accumulate(ids.begin(), ids.end(), 0.0F, [&](float a, int64_t id) { return a + score(id); });
  for (int i = 0; i < p.top_k; ++i) {
    p.ids.set(first + i, ids[i]);
    p.shares[first + i] = share_of(p, score(ids[i]), sum);
  }
}

}  // namespace

void run_on_cpu(const RouteParams& params, const device::CpuStream& stream) {
  const int64_t step = kScoresPerTask / params.experts;
  share_in_steps(stream, params.tokens, step, [&](int64_t token) { route_token(params, token); });
}

}  // namespace sennit::route
