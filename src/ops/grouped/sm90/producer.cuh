// The grouped product's producers. Each warp owns one stage and does all that fills it, so it has a whole
// turn of the ring for its trips to memory. It loads the scales while it waits for the stage.
#pragma once

#include "gpu/pdl.cuh"
#include "ops/grouped/sm90/rows.cuh"

namespace sennit::grouped::sm90 {

template <class Kernel>
class Producer {
 public:
  SENNIT_DEVICE Producer(const Product& p, const Kernel& kernel, Shared& shared, uint32_t stage)
      : p_(p), kernel_(kernel), shared_(shared), ring_{stage} {}

  SENNIT_DEVICE void run() {
    const Schedule schedule(p_, shared_);
    int turn = ring_.index;  // of the tile's stages, this warp's next
    SENNIT_NO_UNROLL
    for (uint32_t index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
      const Job job = schedule.at(index);
      const Layer& layer = p_.layers[job.layer];
      SENNIT_NO_UNROLL
      for (; turn < job.stages; turn += kStages) {
        if (job.steps == 0) {
          begin(job, 0);
        } else if (is_mxfp4(layer)) {
          fill_mxfp4(layer, job, turn);
        } else {
          fill_fp8(layer, job, turn);
        }
        end();
      }
      turn -= job.stages;
    }
    if (turn == 0) {
      begin(Tile{}, 0);
      end();
    }
    gpu::commit_copies();
    gpu::wait_for_copies<0>();
  }

 private:
  struct Span {
    int k;
    bool is_double;
  };

  SENNIT_DEVICE StageScales& scales() const { return shared_.scales[ring_.index]; }

  SENNIT_DEVICE void begin(const Tile& tile, uint32_t bytes) const {
    pipeline(shared_).acquire(ring_);
    if (gpu::elect_one()) {
      shared_.tiles[ring_.index] = tile;
      pipeline(shared_).expect(ring_.index, bytes);
    }
  }

  SENNIT_DEVICE void end() {
    gpu::barrier_await_copies(shared_.full[ring_.index]);
    __syncwarp();
    if (gpu::elect_one()) pipeline(shared_).commit(ring_.index);
    ring_.parity ^= 1;
    is_first_ = false;
  }

  SENNIT_DEVICE void fill_fp8(const Layer& layer, const Job& job, int turn) {
    const Span span{(job.first_step + turn) * kDepth, false};
    start_early(layer, job, span);
    const WeightScales weights(layer, job);
    const uint32_t of_boxes[2]{weights.load_box(span.k, 0), weights.load_box(span.k, 1)};
    RowLoader::Bits of_rows;
    load_operands(layer, job, turn, span, of_rows);
    if (layer.promotion == Promotion::kFolded) {
      SENNIT_UNROLL
      for (int box = 0; box < 2; ++box) {
        const float factor = gemm::decode_scale(of_boxes[box], layer.weight_scales.format.type);
        RowLoader::publish_scales(layer, false, of_rows, {factor, factor}, scales().rows[box]);
      }
      return;
    }
    SENNIT_NO_UNROLL
    for (int group = 0; group < (layer.promotion == Promotion::kByGroup ? kGroups : 1); ++group) {
      if (group > 0) rows_.load_scales(layer, false, span.k + group * kGroup, of_rows);
      weights.copy(span.k + group * kGroup, scales().weights[group]);
      RowLoader::publish_scales(layer, false, of_rows, {1, 1}, scales().rows[group]);
    }
  }

  SENNIT_DEVICE void fill_mxfp4(const Layer& layer, const Job& job, int turn) {
    const Span span{(job.first_step + 2 * turn) * kDepth, true};
    const bool has_fine_rows = layer.promotion == Promotion::kByGroup;
    start_early(layer, job, span);
    BoxCodes codes[2][2];
    SENNIT_UNROLL
    for (int step = 0; step < 2; ++step)
      WeightScales(layer, job).load_codes(span.k + step * kDepth, codes[step]);
    RowLoader::Bits of_rows;
    load_operands(layer, job, turn, span, of_rows);
    SENNIT_UNROLL
    for (int box = 0; box < 2; ++box) {
      const auto fold = [&](int step) {
        const auto [promotion, factor] = codes[step][box].fold(!has_fine_rows, scales().exponents[step][box]);
        shared_.promotions[ring_.index][box][step] = promotion;
        return factor;
      };
      RowLoader::publish_scales(layer, true, of_rows, {fold(0), fold(1)}, scales().rows[box]);
    }
    SENNIT_NO_UNROLL
    for (int group = 1; has_fine_rows && group < kGroups; ++group) {
      rows_.load_scales(layer, true, span.k + group * kGroup, of_rows);
      RowLoader::publish_scales(layer, true, of_rows, {1, 1}, scales().rows[group]);
    }
  }

  SENNIT_DEVICE bool is_early() const { return is_first_ && ring_.index < p_.early_stages; }

  // A launch's first weights need not wait for the kernel that writes the rows.
  SENNIT_DEVICE void start_early(const Layer& layer, const Job& job, Span span) const {
    if (is_first_) begin(job, sizeof(Stage::boxes));
    if (is_early()) load_weights(layer, job, span);
  }

  // The others of the first turn follow the rows, which would else come behind all of them.
  SENNIT_DEVICE void load_operands(const Layer& layer, const Job& job, int turn, Span span,
                                   RowLoader::Bits& of_rows) {
    if (is_first_) gpu::pdl_wait();
    if (turn < kStages) rows_.find(job, span.is_double, [&](int row) { return kernel_.line_of(row); });
    rows_.load_scales(layer, span.is_double, span.k, of_rows);
    if (!is_first_) {
      begin(job, sizeof(Stage::boxes));
      load_weights(layer, job, span);
    }
    rows_.copy(layer, job.rows, span.is_double, span.k, shared_.stages[ring_.index]);
    if (turn == job.stages - 1) kernel_.copy_tags(job, shared_.tags[ring_.index]);
    if (is_first_ && !is_early()) load_weights(layer, job, span);
  }

  SENNIT_DEVICE void load_weights(const Layer& layer, const Job& job, Span span) const {
    if (gpu::elect_one()) {
      const bool is_read_once = p_.streams_weights != 0 && job.is_alone;
      uint64_t& full = shared_.full[ring_.index];
      // This is inlined six times, and the decode kernel must fit in 64 KiB.
      SENNIT_NO_UNROLL
      for (int box = 0; box < 2; ++box) {
        const gpu::Coordinates at(span.is_double ? span.k / 2 : span.k,
                                  job.across * layer.pitch + box * layer.second_box, job.group);
        uint8_t* to = shared_.stages[ring_.index].boxes[box];
        is_read_once ? gpu::load_tile_once(to, layer.map, at, full) : gpu::load_tile(to, layer.map, at, full);
      }
    }
    __syncwarp();
  }

  const Product& p_;
  const Kernel& kernel_;
  Shared& shared_;
  gpu::RingCursor<kStages> ring_;
  RowLoader rows_;
  bool is_first_ = true;  // turn
};

}  // namespace sennit::grouped::sm90
