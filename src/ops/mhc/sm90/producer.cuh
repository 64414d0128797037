// The Hopper boundary's porter: it claims strands, brings the projectors their tiles and sends their sums.
#pragma once

#include "ops/mhc/sm90/epoch.cuh"
#include "ops/mhc/sm90/exchange.cuh"
#include "ops/mhc/sm90/scheduler.cuh"
#include "ops/mhc/sm90/step1.cuh"

namespace sennit::mhc::sm90 {

template <Source kSource>
class Porter {
 public:
  // After the previous kernel has finished.
  SENNIT_DEVICE Porter(const Arguments& a, Shared& shared) : a_(a), shared_(shared), epoch_(a, leads()) {}

  SENNIT_DEVICE void run() {
    bool idle = !has_own_strand(a_);
    const auto find = [&] {
      gpu::admit_next_kernel();
      epoch_.learn();
      // Once some strand has run, its block will see to the others. Until then an idle block would only
      // race with their own.
      const bool needless =
          idle && (first_token() >= a_.call.tokens || Pace(a_.plan, shared_.mailbox).writers_move());
      idle = false;
      const uint32_t strand = needless ? a_.strands() : epoch_.find_unclaimed();
      if (gpu::lane() == 0) shared_.mailbox.strand = strand;
    };
    for_each_strand(a_, shared_, find, [&](const Strand& strand) { carry(strand); });
    if (leads()) epoch_.prepare_next();
  }

 private:
  static constexpr uint32_t kHeadStartTiles = 2;
  static constexpr uint32_t kTilesPerBeat = 4096;

  SENNIT_DEVICE static bool leads() { return blockIdx.x == 0; }

  // The strand is claimed in the shadow of its first loads. If another block was quicker, its first tile is
  // projected all the same, and nothing is sent.
  SENNIT_DEVICE void carry(const Strand& strand) {
    const uint32_t groups = a_.plan.groups;
    load(strand.first_tile, strand.slice);
    epoch_.learn();
    const bool claimed = epoch_.claim(strand.index);
    const uint32_t end = claimed ? a_.tiles() : strand.first_tile + 1;
    uint32_t head_start = strand.is_first() ? kHeadStartTiles : 0;
    uint32_t unloaded = strand.first_tile + groups;
    Pace pace(a_.plan, shared_.mailbox);
    if (!strand.is_first()) pace.waive();
    SENNIT_NO_UNROLL
    for (uint32_t tile = strand.first_tile; tile < end; tile += groups) {
      const bool more = tile + groups < end;
      if (gpu::lane() == 0) shared_.mailbox.more_tiles = more;
      gpu::barrier_arrive(shared_.barriers.sums_free);
      if (unloaded == tile) pace.hold_back(tile);
      const uint32_t reach = min(end, tile + a_.plan.stages * groups);
      // The pace may have changed its mind, but this tile is about to be awaited.
      SENNIT_NO_UNROLL
      for (; unloaded < reach && (unloaded == tile || pace.allows(unloaded)); unloaded += groups)
        load(unloaded, strand.slice);

      sums_ready(shared_).sync();
      if (head_start != 0 && (--head_start == 0 || !more))
        gpu::barrier_arrive(shared_.barriers.head_start_over);
      if (claimed) send_sums(a_.call, shared_.warp_sums, tile, strand.slice, epoch_.tag());
      gpu::admit_next_kernel();  // whose prefetches no longer delay this one's first loads
      if (tile >= kTilesPerBeat && tile % kTilesPerBeat < groups) gpu::draw_ticket(a_.state->heartbeat);
    }
  }

  SENNIT_DEVICE void load(uint32_t tile, int slice) {
    Stage& stage = shared_.stages()[stage_];
    uint64_t& barrier = shared_.barriers.tile_loaded[stage_];
    stage_ = stage_ + 1 == a_.plan.stages ? 0 : stage_ + 1;
    if (!gpu::elect_one()) return;
    const Params& p = a_.call;
    const int first = static_cast<int>(tile * kTileTokens);
    const uint32_t post_bytes =
        kSource == Source::kMix ? min(kTileTokens, p.tokens - first) * sizeof(Quad) : 0;
    gpu::barrier_expect(barrier, rows_read<kSource>() * sizeof(stage.x) + (kStreams + 1) * post_bytes);
    if (reads_row<kSource>(0))
      gpu::load_tile(stage.residual, a_.residual, slice * kSliceWidth, first * kStreams, barrier);
    if (reads_row<kSource>(kStreams)) gpu::load_tile(stage.x, a_.x, slice * kSliceWidth, first, barrier);
    if constexpr (kSource == Source::kMix) {
      gpu::load_run(stage.comb_mix, mix_row(p, first, 0), kStreams * post_bytes, barrier);
      gpu::load_run(stage.post_mix, mix_row(p, first, kStreams), post_bytes, barrier);
    }
  }

  const Arguments& a_;
  Shared& shared_;
  Epoch epoch_;
  uint32_t stage_ = 0;
};

}  // namespace sennit::mhc::sm90
