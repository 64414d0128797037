#include "ops/comm/sharded_launch.h"

#include <numeric>

namespace sennit::comm {
namespace {

constexpr int64_t kPiecePackets = kPieceBytes / kPacketBytes;
constexpr int64_t kRecordAlignment = 128;  // in bytes, after a staged x

constexpr uint32_t kFlagPieces = kWorkers;  // or a multiple, if there would be too many flags

// Up to this, a rank's records go in packets. They save a fence and a crossing, but are twice the bytes.
constexpr int64_t kMostRecordPacketBytes = 1 << 20;  // to all peers together

// An inbox holds the peers' terms of its rank's tokens, their sums, and one rank's records.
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
    first_record = end = algorithm == Algorithm::kPullTwoShot ? 0 : first_sum + packets;
    if (!size.stages_records()) end += size.most_tokens * size.record_pieces() * kPiecePackets;
  }
};

Records records_of(ShardedBoundary& boundary, const ShardedSize& size) {
  const mhc::Params& p = boundary.whole().params();
  const bool casts = p.y_fp8 != nullptr;
  Records r{};
  r.staged = size.stages_records() ? 1 : 0;
  r.pieces = size.record_pieces();
  r.most_tokens = size.most_tokens;
  r.y_scale = p.y_scale.plain();
  r.groups = casts ? ceil_div(p.hidden, mhc::group_size(p.quant)) : 0;
  r.scales_are_bytes =
      p.quant == mhc::Quant::kGroups32Ue8m0 || p.quant == mhc::Quant::kGroups128Ue8m0 ? 1 : 0;
  std::partial_sum(boundary.tokens().begin(), boundary.tokens().end(), r.first_tokens + 1);

  const uint32_t y_pieces = p.y != nullptr ? size.row_bytes() / kPieceBytes : 0;
  const uint32_t fp8_pieces = casts ? p.hidden / kPieceBytes : 0;
  r.sections[Records::kY] = {static_cast<uint8_t*>(p.y), 0, y_pieces, 0};
  r.sections[Records::kFp8] = {p.y_fp8, y_pieces, fp8_pieces, 0};
  r.sections[Records::kScales] = {nullptr, y_pieces + fp8_pieces, ceil_div(r.groups, 2U), 0};
  return r;
}

// A chunk costs its block a trip to the peers, so each block gets one.
void cut_chunks(ShardedExchange& e, uint32_t blocks) {
  Params& p = e.scatter;
  const uint32_t pieces = p.operands.largest / kPieceBytes;
  const bool pulled = p.channel.header.signature.algorithm == Algorithm::kPullTwoShot;
  const uint32_t granule = pulled ? round_up(ceil_div(pieces, kMaxChunks), kFlagPieces) : kSpanPackets;
  cut(p, kPieceBytes, granule, blocks);
  e.flags = pulled ? ceil_div(pieces, granule) : 0;
  e.chunk_flags = p.chunk_units / granule;
}

// Few blocks receive where few will do, so that the others leave their SMs to the next kernel.
void cut_segments(Records& r, const Channel& c, uint32_t blocks) {
  constexpr uint32_t kFewPieces = 8192;  // then latency matters most
  const uint32_t records = r.most_tokens * (c.world - 1);
  r.quiet = records * r.pieces > kFewPieces ? 1 : 0;
  r.segment_pieces = r.staged != 0 ? Records::kMostStagedSegment : Records::kMostPacketSegment;
  if (r.quiet == 0) r.segment_pieces /= 2;
  uint32_t segments = 0;
  for (Records::Section& section : r.sections)
    section.first_segment = std::exchange(segments, segments + ceil_div(section.pieces, r.segment_pieces));
  r.segments = SmallDivisor::of(segments);
  r.peers = SmallDivisor::of(std::max(c.world - 1, 1));
  r.all_segments = records * segments;
  const uint32_t own_tokens = r.first_tokens[c.rank + 1] - r.first_tokens[c.rank];
  r.receivers =
      std::min(blocks, std::max(own_tokens, ceil_div<uint32_t>(r.all_segments, mhc::sm90::kConsumerWarps)));
}

}  // namespace

ShardedSize ShardedSize::of(ShardedBoundary& boundary, int world) {
  const mhc::Params& p = boundary.whole().params();
  const Gather gather = p.y_fp8 == nullptr ? Gather::kY : p.y == nullptr ? Gather::kFp8 : Gather::kBoth;
  return {p.type, p.hidden, world, gather, static_cast<int64_t>(std::ranges::max(boundary.tokens()))};
}

// With room for the cast that has most scales.
int64_t ShardedSize::record_pieces() const {
  const int64_t cast_bytes = hidden + kPacketBytes * ceil_div<int64_t>(hidden, 32);
  const int64_t bytes = (gather != Gather::kFp8 ? row_bytes() : 0) + (gather != Gather::kY ? cast_bytes : 0);
  return round_up<int64_t>(ceil_div<int64_t>(bytes, kPieceBytes), kSpanPackets);
}

bool ShardedSize::stages_records() const {
  return (world - 1) * most_tokens * record_pieces() * kPieceBytes > kMostRecordPacketBytes;
}

// A pulled record has a flag, of which there are as many as chunks.
bool ShardedSize::fits_inbox(Algorithm algorithm) const {
  return most_tokens <= kMaxChunks && InboxPlan(*this, algorithm).end <= kInboxPackets;
}

bool ShardedSize::fits_staging(uint64_t x_bytes, uint64_t buffer_bytes) const {
  return round_up<uint64_t>(x_bytes, kRecordAlignment) + most_tokens * record_pieces() * kPieceBytes <=
         buffer_bytes;
}

ShardedExchange spread(ShardedExchange exchange, uint32_t blocks) {
  cut_chunks(exchange, blocks);
  cut_segments(exchange.records, exchange.scatter.channel, blocks);
  return exchange;
}

void launch_sharded(Algorithm algorithm, Fused tier, LaunchSharded launch, const pack::LoadedKernel& kernel,
                    const ShardedCall& call) {
  const ShardedSize size = ShardedSize::of(call.checked, call.scatter.channel.world);
  const InboxPlan inbox(size, algorithm);
  ShardedExchange exchange{.scatter = params_for(call.scatter, algorithm),
                           .term_pitch = static_cast<uint32_t>(inbox.term_pitch),
                           .first_sum = static_cast<uint32_t>(inbox.first_sum),
                           .flags = 0,
                           .chunk_flags = 0,
                           .records = records_of(call.checked, size)};
  exchange.scatter.channel.header.signature.fused = tier;
  const uint64_t after_x = round_up<uint64_t>(call.scatter.call.bytes, kRecordAlignment) / kPieceBytes;
  exchange.records.first = size.stages_records() ? after_x : inbox.first_record;
  const ShardedLaunch planned{call.own, exchange, call.scatter.pdl};
  call.own.params.tokens == 0 ? call.idle.launch(planned) : launch(kernel, planned);
}

}  // namespace sennit::comm
