#include "ops/mhc_backward/launch.h"

#include <algorithm>

#include "ops/mhc/catalog.h"
#include "ops/mhc_backward/catalog.h"
#include "ops/mhc_backward/portable/launch.h"
#include "ops/mhc_backward/sm90/launch.h"
#include "ops/mhc_backward/sm90/params.h"

namespace sennit::mhc::backward {
namespace {

// Tokens are split into as many groups as make this many columns of flat(R) in all. That is 128 Hopper
// blocks, about one for each SM. It cannot follow the real count, because it fixes the order of sums.
constexpr int64_t kGroupedColumns = 128 * kStreams * kSliceWidth;

// How a shape is divided, and the workspace's regions as offsets in bytes.
struct Layout {
  int64_t portable_slices;
  int64_t sm90_slices;  // 0 for a shape that the tuned kernels do not take
  SlicedPlan sliced;
  int64_t groups;
  int64_t share_floats;
  size_t factors, shares, fn_parts, norm_parts, size;  // Sums come first

  Layout(Type type, int64_t tokens, int64_t streams, int64_t hidden)
      : portable_slices(ceil_div<int64_t>(streams * hidden, kPortableSliceWidth)),
        sm90_slices(sm90_slices_of(type, streams, hidden)),
        sliced(is_sliced_shape(type, streams, hidden) ? SlicedPlan(tokens, hidden) : SlicedPlan()),
        groups(
            std::min(std::max<int64_t>(kGroupedColumns / (streams * round_up<int64_t>(hidden, kThreads)), 1),
                     ceil_div<int64_t>(tokens, kTileTokens))) {
    streams <= kFewStreams ? place<kFewStreams>(tokens, streams, hidden)
                           : place<kMaxStreams>(tokens, streams, hidden);
  }

  template <int kN>
  void place(int64_t tokens, int64_t streams, int64_t hidden) {
    const auto after = [](size_t start, int64_t count, size_t bytes) {
      return round_up<size_t>(start + count * bytes, 128);
    };
    share_floats = sizeof(Shares<kN>) / sizeof(float);
    const int64_t slices = std::max({portable_slices, sm90_slices, sliced.sums_slices});
    factors = after(0, slices * tokens, sizeof(Sums<kN>));
    shares = after(factors, tokens, sizeof(Factors<kN>));
    fn_parts = after(shares, ceil_div<int64_t>(tokens, kFactorsTokens), sizeof(Shares<kN>));
    norm_parts = after(fn_parts, groups * streams * (streams + 2) * streams * hidden, sizeof(float));
    size = after(norm_parts, std::max(groups, sliced.rows_groups) * hidden, sizeof(float));
  }
};

Arguments arguments_for(const Gradients& g, const Layout& layout, void* workspace) {
  // The mixes' parts take the place of the sums, which are spent by then.
  static_assert(sizeof(Sums<kStreams>) >=
                sizeof(float) * kStreams * (kStreams + 1) * (sliced::kSumsColumns / sliced::kRowsColumns));
  const int64_t mix_slices = std::max(layout.sm90_slices, layout.sliced.rows_slices);
  auto* bytes = static_cast<std::byte*>(workspace);
  auto* floats = static_cast<float*>(workspace);
  return {.gradients = g,
          .sums = workspace,
          .factors = bytes + layout.factors,
          .shares = bytes + layout.shares,
          .post_parts = floats,
          .comb_parts = floats + mix_slices * g.call.tokens * kStreams,
          .fn_parts = reinterpret_cast<float*>(bytes + layout.fn_parts),
          .norm_parts = reinterpret_cast<float*>(bytes + layout.norm_parts),
          .slices = 0,
          .groups = static_cast<int32_t>(layout.groups),
          .norm_groups = static_cast<int32_t>(layout.groups),
          .whole_sums = 0,
          .stages = 0};
}

// The longest chains of loads come first.
Totals totals_for(const Arguments& a, const Layout& layout, bool mixes_in_parts) {
  const Gradients& g = a.gradients;
  const Params& p = g.call;
  const auto total = [](const float* parts, void* to, int64_t count, int64_t terms, int64_t stride = 0,
                        Type type = Type::kFloat32) {
    return Total{parts, to, to != nullptr ? count : 0, std::max(stride, count), static_cast<int32_t>(terms),
                 type};
  };
  const auto* shares = static_cast<const float*>(a.shares);
  const int blocks = ceil_div(p.tokens, kFactorsTokens);
  const int64_t mixes = mixes_in_parts ? int64_t{p.tokens} * p.streams : 0;
  return {{total(shares, g.base, p.outputs, blocks, layout.share_floats),
           total(shares + layout.share_floats - 3, g.scale, p.outputs == p.streams ? 1 : 3, blocks,
                 layout.share_floats),
           total(a.post_parts, g.post_mix, mixes, a.slices),
           total(a.comb_parts, g.comb_mix, mixes * p.streams, a.slices),
           total(a.norm_parts, g.norm_weight, p.hidden, a.norm_groups, 0, p.norm_type),
           total(a.fn_parts, g.fn, int64_t{p.outputs} * p.streams * p.hidden, a.groups)}};
}

}  // namespace

size_t workspace_size(Type type, int64_t tokens, int64_t streams, int64_t hidden) {
  return Layout(type, tokens, streams, hidden).size;
}

void launch(device::Device& gpu, const Gradients& g, void* stream, void* workspace) {
  const Params& p = g.call;
  const int sm_count = gpu.sm_count(stream);
  const pack::Shape shape = shape_of(p.type, p.streams, p.hidden, p.tokens);
  // All are found before any runs, so that a call with no kernel writes nothing.
  const Chosen sums = kSumsOp.choose(shape, gpu, sm_count);
  const Chosen factors = kFactorsOp.choose(shape, gpu, sm_count);
  const Chosen totals = kTotalsOp.choose(shape, gpu, sm_count);
  const Chosen rows = kRowsOp.choose(shape, gpu, sm_count);

  const Layout layout(p.type, p.tokens, p.streams, p.hidden);
  Progress progress{.arguments = arguments_for(g, layout, workspace),
                    .portable_slices = static_cast<int32_t>(layout.portable_slices),
                    .sm90_slices = static_cast<int32_t>(layout.sm90_slices),
                    .mixes_in_parts = false};
  const StageCall call{gpu, stream, sm_count, progress};
  if (p.fn != nullptr) {
    sums.launch(call);
    factors.launch(call);
  }
  if (g.wants_rows() || g.wants_weights()) rows.launch(call);
  totals.launch({gpu, stream, sm_count, totals_for(progress.arguments, layout, progress.mixes_in_parts)});
}

}  // namespace sennit::mhc::backward
