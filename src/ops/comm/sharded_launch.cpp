#include "ops/comm/sharded_launch.h"

#include <bit>
#include <numeric>

namespace sennit::comm {
namespace {

constexpr int64_t kPiecePackets = kPieceBytes / kPacketBytes;
constexpr int64_t kRecordAlignment = 128;  // in bytes, after a staged x

// An inbox holds the peers' terms of its rank's tokens, their sums, and the peers' records.
struct InboxPlan {
  int64_t term_pitch;
  int64_t first_sum;
  int64_t first_record;
  int64_t end;

  InboxPlan(const ShardedSize& size, Algorithm algorithm) {
    const int64_t pieces = size.most_tokens * size.row_bytes() / kPieceBytes;
    const int64_t packets = round_up<int64_t>(pieces, kSpanPackets) * kPiecePackets;
    term_pitch = algorithm == Algorithm::kPushTwoShot ? packets : 0;
    first_sum = size.world * term_pitch;
    first_record = end = first_sum + packets;
    if (algorithm != Algorithm::kPullTwoShot)
      end += (size.world - 1) * size.most_tokens * size.record_pieces() * kPiecePackets;
  }
};

// Pushed chunks meet no peer's, so they are as small as gives each block one. Pulled ones meet by a flag, and
// may depend on nothing that ranks differ in.
uint32_t chunk_pieces(const ShardedSize& size, Algorithm algorithm, uint32_t pieces, int sm_count) {
  const uint32_t least = std::max(kSpanPackets, ceil_div(pieces, kMaxChunks));
  const uint32_t wanted =
      algorithm == Algorithm::kPullTwoShot ? 4096 / size.world : ceil_div<uint32_t>(pieces, sm_count);
  return std::bit_ceil(std::max(least, wanted));
}

Records records_of(ShardedBoundary& boundary, const ShardedSize& size) {
  const mhc::Params& p = boundary.whole().params();
  const bool casts = p.y_fp8 != nullptr;
  const bool in_fp32 = p.quant == mhc::Quant::kGroups128 || p.quant == mhc::Quant::kGroups128Ue8m0InFp32;
  Records records{};
  records.y = static_cast<uint8_t*>(p.y);
  records.y_fp8 = p.y_fp8;
  records.y_scale = p.y_scale;
  std::partial_sum(boundary.tokens().begin(), boundary.tokens().end(), records.first_tokens + 1);
  records.most_tokens = size.most_tokens;
  records.y_pieces = p.y != nullptr ? size.row_bytes() / kPieceBytes : 0;
  records.fp8_pieces = casts ? p.hidden / kPieceBytes : 0;
  records.scale_shift = in_fp32 ? 2 : 0;
  records.scale_bytes = casts ? ceil_div(p.hidden, mhc::group_size(p.quant)) << records.scale_shift : 0;
  records.pieces = size.record_pieces();
  return records;
}

}  // namespace

ShardedSize ShardedSize::of(ShardedBoundary& boundary, int world) {
  const mhc::Params& p = boundary.whole().params();
  const Gather gather = p.y_fp8 == nullptr ? Gather::kY : p.y == nullptr ? Gather::kFp8 : Gather::kBoth;
  return {p.type, p.hidden, world, gather, static_cast<int64_t>(std::ranges::max(boundary.tokens()))};
}

// No cast has more than four bytes of scales for 128 columns.
int64_t ShardedSize::record_pieces() const {
  const int64_t cast_bytes = hidden + 4 * ceil_div<int64_t>(hidden, 128);
  const int64_t bytes = (gather != Gather::kFp8 ? row_bytes() : 0) + (gather != Gather::kY ? cast_bytes : 0);
  return round_up<int64_t>(ceil_div<int64_t>(bytes, kPieceBytes), kSpanPackets);
}

// A pulled record has a flag, of which there are as many as chunks.
bool ShardedSize::fits_inbox(Algorithm algorithm) const {
  return most_tokens <= kMaxChunks && InboxPlan(*this, algorithm).end <= kInboxPackets;
}

bool ShardedSize::fits_staging(uint64_t x_bytes, uint64_t buffer_bytes) const {
  return round_up<uint64_t>(x_bytes, kRecordAlignment) + most_tokens * record_pieces() * kPieceBytes <=
         buffer_bytes;
}

void launch_sharded(Algorithm algorithm, Fused tier, LaunchSharded launch, const pack::LoadedKernel& kernel,
                    const ShardedCall& call) {
  const ShardedSize size = ShardedSize::of(call.checked, call.scatter.channel.world);
  const InboxPlan inbox(size, algorithm);
  const bool pulls = algorithm == Algorithm::kPullTwoShot;
  ShardedExchange exchange{.scatter = params_for(call.scatter, algorithm),
                           .records = records_of(call.checked, size),
                           .chunk_shift = 0,
                           .term_pitch = static_cast<uint32_t>(inbox.term_pitch),
                           .first_sum = static_cast<uint32_t>(inbox.first_sum),
                           .pulled = pulls ? 1U : 0U};
  Params& scatter = exchange.scatter;
  scatter.channel.header.signature.fused = tier;
  scatter.units = scatter.operands.largest / kPieceBytes;
  scatter.chunk_units = chunk_pieces(size, algorithm, scatter.units, call.own.placement.sm_count);
  scatter.chunks = ceil_div(scatter.units, scatter.chunk_units);
  exchange.chunk_shift = std::countr_zero(scatter.chunk_units);

  Records& records = exchange.records;
  records.pulled = exchange.pulled;
  records.first = records.pulled ? round_up<uint64_t>(call.scatter.call.bytes, kRecordAlignment) / kPieceBytes
                                 : inbox.first_record;
  records.eager = 0;
  const ShardedLaunch planned{call.own, exchange, call.scatter.pdl};
  call.own.params.tokens == 0 ? call.idle.launch(planned) : launch(kernel, planned);
}

}  // namespace sennit::comm
