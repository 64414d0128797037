#include "ops/mhc_backward/launch.h"

#include <algorithm>

#include "ops/mhc/catalog.h"
#include "ops/mhc_backward/sm90/params.h"
#include "pack/runtime/dispatch.h"

namespace sennit::mhc::backward {
namespace {

using pack::always;
using pack::KernelSpec;
using pack::Shape;

// KernelSpec::variant is this, or for a portable kernel the most streams that it takes.
constexpr int kSm90 = -1;

// Tokens are split into as many groups as make this many columns of flat(R) in all. That is 128 Hopper
// blocks, about one for each SM. It cannot follow the real count, because it fixes the order of sums.
constexpr int64_t kGroupedColumns = 128 * kStreams * kSliceWidth;

// Any whole number of slices will do, so these are more shapes than the forward kernel takes.
bool suits_sm90(Type type, int64_t streams, int64_t hidden) {
  return type == Type::kBFloat16 && streams == kStreams && hidden % kSliceWidth == 0 &&
         hidden <= sm90::kMaxHidden;
}

bool accepts(const KernelSpec& kernel, const Shape& shape) {
  const int64_t streams = shape[1];
  if (kernel.variant == kSm90) return suits_sm90(static_cast<Type>(shape[0]), streams, shape[2]);
  return kernel.variant == 0 || kernel.variant == (streams <= kFewStreams ? kFewStreams : kMaxStreams);
}

KernelSpec portable_kernel(const std::string& name, unsigned threads, int streams) {
  return {.name = name + (streams != 0 ? "_n" + std::to_string(streams) : ""),
          .source = "ops/mhc_backward/portable/backward.cu",
          .order = "rows",
          .threads = threads,
          .variant = streams,
          .accepts = accepts,
          .suits = always,
          .rule = "any shape"};
}

KernelSpec sm90_kernel(const char* name, unsigned shared_bytes) {
  return {.name = name,
          .source = "ops/mhc_backward/sm90/backward.cu",
          .features = {"cp_async", "mma_bf16"},
          .targets = {"sm_90a"},
          .order = "slices",
          .threads = kThreads,
          .shared_bytes = shared_bytes,
          .variant = kSm90,
          .accepts = accepts,
          .suits = always,
          .rule = "bf16, 4 streams and a hidden size that is a multiple of 256"};
}

// How a shape is divided, and the workspace's regions as offsets in bytes.
struct Layout {
  int64_t portable_slices;
  int64_t sm90_slices;  // 0 for a shape that the Hopper kernels do not take
  int64_t groups;
  int64_t share_floats;
  size_t factors, shares, fn_parts, norm_parts, size;  // Sums come first

  Layout(Type type, int64_t tokens, int64_t streams, int64_t hidden)
      : portable_slices(ceil_div<int64_t>(streams * hidden, kPortableSliceWidth)),
        sm90_slices(suits_sm90(type, streams, hidden) ? hidden / kSliceWidth : 0),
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
    factors = after(0, std::max(portable_slices, sm90_slices) * tokens, sizeof(Sums<kN>));
    shares = after(factors, tokens, sizeof(Factors<kN>));
    fn_parts = after(shares, ceil_div<int64_t>(tokens, kFactorsTokens), sizeof(Shares<kN>));
    norm_parts = after(fn_parts, groups * streams * (streams + 2) * streams * hidden, sizeof(float));
    size = after(norm_parts, groups * hidden, sizeof(float));
  }
};

Arguments arguments_for(const Gradients& g, const Layout& layout, void* workspace) {
  // The mixes' parts take the place of the sums, which are spent by then.
  static_assert(sizeof(Sums<kStreams>) >= sizeof(float) * kStreams * (kStreams + 1));
  auto* bytes = static_cast<std::byte*>(workspace);
  auto* floats = static_cast<float*>(workspace);
  return {.gradients = g,
          .sums = workspace,
          .factors = bytes + layout.factors,
          .shares = bytes + layout.shares,
          .post_parts = floats,
          .comb_parts = floats + layout.sm90_slices * g.call.tokens * kStreams,
          .fn_parts = reinterpret_cast<float*>(bytes + layout.fn_parts),
          .norm_parts = reinterpret_cast<float*>(bytes + layout.norm_parts),
          .slices = 0,
          .groups = static_cast<int32_t>(layout.groups),
          .whole_sums = 0};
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
           total(a.post_parts, g.post_mix, mixes, layout.sm90_slices),
           total(a.comb_parts, g.comb_mix, mixes * p.streams, layout.sm90_slices),
           total(a.norm_parts, g.norm_weight, p.hidden, a.groups, 0, p.norm_type),
           total(a.fn_parts, g.fn, int64_t{p.outputs} * p.streams * p.hidden, a.groups)}};
}

}  // namespace

pack::OpSpec describe(Op op) {
  pack::OpSpec spec = mhc::describe(Op::kMhcPostPre);  // for its dimensions and probes
  spec.layout_headers.insert(
      spec.layout_headers.end(),
      {"ops/mhc_backward/params.h", "ops/mhc_backward/arguments.h", "ops/mhc_backward/sm90/params.h"});
  spec.kernels.clear();
  const auto add_portable = [&](const char* name, unsigned threads) {
    for (const int streams : {kFewStreams, kMaxStreams})
      spec.kernels.push_back(portable_kernel(name, threads, streams));
  };
  if (op == Op::kMhcBackwardSums) {
    spec.name = "mhc_backward.sums";
    spec.kernels.push_back(sm90_kernel("mhc_backward_sm90_sums", sizeof(SumsShared)));
    add_portable("mhc_backward_portable_sums", kThreads);
  } else if (op == Op::kMhcBackwardFactors) {
    spec.name = "mhc_backward.factors";
    add_portable("mhc_backward_factors", kFactorsThreads);
  } else if (op == Op::kMhcBackwardRows) {
    spec.name = "mhc_backward.rows";
    spec.kernels.push_back(sm90_kernel("mhc_backward_sm90_rows", sizeof(RowsShared)));
    add_portable("mhc_backward_portable_rows", kThreads);
  } else {
    spec.name = "mhc_backward.totals";
    spec.kernels.push_back(portable_kernel("mhc_backward_totals", kThreads, 0));
  }
  return spec;
}

size_t workspace_size(Type type, int64_t tokens, int64_t streams, int64_t hidden) {
  return Layout(type, tokens, streams, hidden).size;
}

void launch(device::Device& gpu, const Gradients& g, void* stream, void* workspace) {
  const Params& p = g.call;
  const int sm_count = gpu.sm_count(stream);
  const Shape shape = shape_of(p.type, p.streams, p.hidden, p.tokens);
  // All are found before any runs, so that a call with no kernel writes nothing.
  const auto find = [&](Op op) {
    return pack::dispatch(catalog(), static_cast<size_t>(op), shape, gpu, sm_count);
  };
  const pack::LoadedKernel sums = find(Op::kMhcBackwardSums);
  const pack::LoadedKernel factors = find(Op::kMhcBackwardFactors);
  const pack::LoadedKernel totals = find(Op::kMhcBackwardTotals);
  const pack::LoadedKernel rows = find(Op::kMhcBackwardRows);
  const auto run = [&](const pack::LoadedKernel& kernel, device::Argument arguments, int64_t blocks) {
    if (blocks == 0) return;
    gpu.launch({.kernel = kernel.handle,
                .stream = stream,
                .params = arguments,
                .blocks = static_cast<unsigned>(blocks),
                .threads = kernel.spec->threads,
                .shared_bytes = kernel.spec->shared_bytes,
                .programmatic = false});
  };

  const Layout layout(p.type, p.tokens, p.streams, p.hidden);
  Arguments a = arguments_for(g, layout, workspace);
  if (p.fn != nullptr) {
    const bool tuned = sums.spec->variant == kSm90;
    a.whole_sums = tuned ? 1 : 0;
    a.slices = static_cast<int32_t>(tuned ? layout.sm90_slices : layout.portable_slices);
    run(sums, &a, int64_t{a.slices} * (tuned ? a.groups : ceil_div(p.tokens, kTileTokens)));
    run(factors, &a, ceil_div(p.tokens, kFactorsTokens));
  }
  const bool tuned = rows.spec->variant == kSm90;
  if (g.wants_rows() || g.wants_weights()) {
    const PortableRows roles(a);
    a.slices = static_cast<int32_t>(layout.sm90_slices);
    run(rows, &a, tuned ? a.slices * a.groups : roles.fn_blocks + roles.norm_blocks + roles.token_blocks);
  }
  const Totals wanted = totals_for(a, layout, tuned);
  int64_t blocks = 0;
  for (const Total& total : wanted.totals) blocks += total.blocks();
  run(totals, &wanted, blocks);
}

}  // namespace sennit::mhc::backward
