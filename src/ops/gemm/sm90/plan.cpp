#include "ops/gemm/sm90/plan.h"

#include <algorithm>
#include <cmath>

namespace sennit::gemm::sm90 {
namespace {

constexpr int kFewestSteps = 4;  // in a split

// Clusters of more than two leave some SMs of each group unused.
int64_t splits_that_fit(int64_t tiles, int sm_count) {
  return std::max(std::min<int64_t>(2, sm_count / tiles), sm_count * 4 / 5 / tiles);
}

double estimate_ns(const Rating& rating, const Problem& problem, int64_t blocks, int splits, int sm_count) {
  constexpr double kBytesPerNs = 3000;
  const int64_t waves = ceil_div<int64_t>(blocks, sm_count);
  const double fill = static_cast<double>(blocks) / static_cast<double>(waves * sm_count);
  const auto steps = static_cast<double>(ceil_div(problem.k, int64_t{kDepth} * splits));
  const double step = rating.lone_step + (rating.full_step - rating.lone_step) * fill * fill;
  const double work = static_cast<double>(waves) * (steps * step + rating.tile);
  const double memory = static_cast<double>(problem.batches * (problem.m + problem.n)) *
                        static_cast<double>(problem.k) / kBytesPerNs;
  // Work and memory overlap, but not perfectly where they are alike.
  const double both = std::sqrt(std::sqrt(work * work * work * work + memory * memory * memory * memory));
  return rating.start + both + (splits > 1 ? rating.split : 0);
}

}  // namespace

Plan plan(const Cover& cover, const Rating& rating, const Problem& problem, int sm_count,
          int largest_cluster) {
  const int64_t token_tiles = ceil_div<int64_t>(problem.m, cover.tokens);
  const int64_t weight_tiles = ceil_div<int64_t>(problem.n, cover.weights);
  const int64_t tiles = token_tiles * weight_tiles * problem.batches;
  const auto with = [&](int splits) {
    const int cluster = cover.paired ? 2 : splits;
    const int64_t rounds =
        splits > 1 ? 1 : ceil_div<int64_t>(tiles, std::max(sm_count * cover.blocks_per_sm / cluster, 1));
    return Plan{{token_tiles, weight_tiles, splits, cluster, ceil_div(tiles, rounds)},
                estimate_ns(rating, problem, tiles * cluster, splits, sm_count)};
  };
  const Plan whole = with(1);
  if (cover.paired || problem.batch_invariant) return whole;
  const int64_t splits =
      std::min({splits_that_fit(tiles, sm_count), ceil_div<int64_t>(problem.k, kDepth) / kFewestSteps,
                int64_t{largest_cluster}});
  if (splits < 2) return whole;
  const Plan split = with(static_cast<int>(splits));
  return split.estimate_ns < whole.estimate_ns ? split : whole;
}

}  // namespace sennit::gemm::sm90
