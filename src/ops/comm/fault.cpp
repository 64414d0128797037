#include "ops/comm/fault.h"

#include <fmt/ranges.h>

#include <atomic>
#include <numeric>
#include <vector>

#include "core/status.h"
#include "core/tensor.h"
#include "ops/comm/shape_code.h"

namespace sennit::comm {
namespace {

std::string rank_names(uint32_t fault) {
  std::vector<int> ranks;
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if ((fault >> rank & 1U) != 0) ranks.push_back(rank);
  }
  return fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "));
}

std::string describe(Gathered forms) {
  constexpr std::array kCasts{"", "1x128", "1x32", "1x128 of ue8m0", "1x128 of ue8m0 in fp32"};
  if (forms.quant == 0) return forms.y != 0 ? " for y" : "";
  return fmt::format(" for {}y_fp8 in {} with a {}{} y_scale", forms.y != 0 ? "y and " : "",
                     kCasts.at(forms.quant % kCasts.size()), forms.packed_scales != 0 ? "packed, " : "",
                     forms.column_major_scales != 0 ? "column-major" : "row-major");
}

std::string describe(const Signature& call, const Signature& other, int world) {
  constexpr std::array kNames{"all_reduce", "all_gather", "reduce_scatter", "post_pre", "post_pre_sharded"};
  const std::span sizes = std::span(call.sizes).first(world);
  const bool is_uneven = std::ranges::max(sizes) != 0;
  const std::string name =
      fmt::format("{} {}", kNames[static_cast<size_t>(call.collective) % kNames.size()],
                  is_uneven && call.collective == Collective::kAllGather ? "into" : "of");
  const std::string type = dlpack_type_name({call.type_code, call.type_bits, 1});
  std::string text = fmt::format("{} {} in a long shape with the digest {:02x}", name, type,
                                 fmt::join(call.shape.bytes, ""));
  if (const auto shape = decode(call.shape)) {
    const uint64_t bytes =
        std::accumulate(shape->begin(), shape->end(), uint64_t{call.type_bits} / 8, std::multiplies());
    text = fmt::format("{} {} bytes of {} in shape {}", name, bytes, type, dims_text(*shape));
  }
  if (call.collective == Collective::kAllGather || call.collective == Collective::kReduceScatter)
    text += fmt::format(" along dimension {}", call.dim);
  if (is_uneven) text += fmt::format(" with sizes [{}]", fmt::join(sizes, ", "));
  text += describe(call.gathered);
  if (const auto more = static_cast<int32_t>(call.skipped - other.skipped); more > 0)
    text += fmt::format(" after {} empty or refused calls more than the other", more);
  return text;
}

std::string mismatch(const Report& report, const std::string& other, const sennit_comm_config& config) {
  const int rank = config.rank;
  const std::string ours = describe(report.ours.signature, report.theirs.signature, config.world_size);
  const std::string theirs = describe(report.theirs.signature, report.ours.signature, config.world_size);
  if (ours != theirs) return fmt::format("rank {} called {}, but {} called {}", rank, ours, other, theirs);
  return fmt::format("rank {} and {} chose different kernels for {}; check their arguments, packs and tables",
                     rank, other, ours);
}

}  // namespace

void throw_if_failed(Report& report, const sennit_comm_config& config) {
  const uint32_t word = std::atomic_ref(report.fault).load(std::memory_order_acquire);
  if (word == 0) return;
  constexpr const char* kEnd = "This communicator refuses further calls";
  const std::string ranks = rank_names(word);
  switch (fault_of(word)) {
    case Fault::kTimeout:
      fail(SENNIT_TIMEOUT, "{} did not arrive within the timeout of {} s. {}", ranks, config.timeout_seconds,
           kEnd);
    case Fault::kMismatch:
      fail(SENNIT_COMM_ERROR, "ranks disagree: {}. {}", mismatch(report, ranks, config), kEnd);
    case Fault::kOverlap:
      fail(SENNIT_COMM_ERROR, "{} ran two calls at once; order graph replays that share a communicator. {}",
           ranks, kEnd);
    case Fault::kInterrupted:
      fail(SENNIT_COMM_ERROR, "{} was interrupted while it waited. {}", ranks, kEnd);
    case Fault::kUnordered:
      fail(SENNIT_COMM_ERROR,
           "{} called sennit_comm_skip, which replays cannot see; where there are graphs, use "
           "sennit_comm_skip_on. {}",
           ranks, kEnd);
    default:
      fail(SENNIT_COMM_ERROR, "the input of {} lies in a buffer that is not registered with every rank. {}",
           ranks, kEnd);
  }
}

}  // namespace sennit::comm
