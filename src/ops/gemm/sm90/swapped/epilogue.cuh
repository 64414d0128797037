// From the swapped GEMM's sums to its output.
//
// With a split K, a tile's warps are dealt to the cluster's blocks in turn. Each warp sends its sums to its
// owner's inbox. There the fragments are dealt to the warps, which add their parts in rank order.
//
// After the last sum nothing hides an instruction's latency, so all that can be is worked out before the
// first.
#pragma once

#include "gpu/mma_8x8.cuh"
#include "gpu/sync.cuh"
#include "ops/gemm/sm90/swapped/mainloop.cuh"

namespace sennit::gemm::sm90::swapped {

// With a split K there is one tile.
class Epilogue {
 public:
  SENNIT_DEVICE Epilogue(const TiledProduct& p, const Split& split, Shared& shared, int warp)
      : p_(p), shared_(shared), rank_(split.rank), warp_(warp) {}

  // Before the previous kernel has finished.
  SENNIT_DEVICE void prepare(Tile tile) {
    tile_ = tile;
    const ProductParams& call = p_.call;
    is_plain_ = call.out_type == Type::kBFloat16 && call.n % 2 == 0 && call.scale_result == nullptr &&
                call.amax == nullptr;
    const uint32_t token = tile.token + gpu::lane() / 4;
    const uint32_t weight = tile.weight + gpu::lane() % 4 * 2;
    plain_ =
        static_cast<gpu::bf16*>(call.out) + (int64_t{token} * call.batches + tile.batch) * call.n + weight;
    asm volatile("" : "+l"(plain_));
    stored_ = gpu::afresh(is_split() ? pairs_in_output<true>(token, weight)
                                     : pairs_in_output<false>(token, weight));
    if (is_split()) prepare_exchange();
  }

  // Before the tile's sums, so that they come with its first operands.
  SENNIT_DEVICE void load_terms() const {
    if (!needs_terms(p_.call)) return;
    const TileLines lines{p_, tile_};
    if (threadIdx.x < kWeights) {
      shared_.terms.weights[threadIdx.x] = lines.weight_terms(threadIdx.x);
    } else if (const uint32_t token = threadIdx.x - kWeights; token < kTokens) {
      shared_.terms.token_scales[token] = lines.token_term(token);
    }
  }

  SENNIT_DEVICE void write(const Sums& sums, ResultWriter& writer) const {
    if (is_split()) {
      Values<true> values;
      exchange(sums, values);
      return finish<true>(values, writer);
    }
    Values<false> values;
    SENNIT_UNROLL
    for (int j = 0; j < kFragments; ++j) values[j] = fragment_of(sums, j);
    finish<false>(values, writer);
  }

 private:
  // The most fragments that a warp finishes.
  template <bool kSplit>
  static constexpr int kOwn = kSplit ? kFragments / 2 : kFragments;
  template <bool kSplit>
  using Values = float4[kOwn<kSplit>];

  // Where it starts in the tile.
  struct Fragment {
    uint32_t token;
    uint32_t weight;
    bool exists;
  };

  SENNIT_DEVICE bool is_split() const { return p_.splits > 1; }

  SENNIT_DEVICE static float4 fragment_of(const Sums& sums, int j) {
    return {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
  }

  // Among this block's fragments. Those of one sending warp are neighbours.
  SENNIT_DEVICE uint32_t number_of(int i) const { return warp_ + i * kConsumerWarps; }

  template <bool kSplit>
  SENNIT_DEVICE Fragment fragment(int i) const {
    const uint32_t sender = kSplit ? number_of(i) / kFragments * p_.splits + rank_ : warp_;
    const uint32_t j = kSplit ? number_of(i) % kFragments : i;
    return {sender / 4 * kOwnTokens + j * 8, sender % 4 * 16, sender < kConsumerWarps};
  }

  // Where a fragment's first part lies, which only this warp reads.
  template <bool kSplit>
  SENNIT_DEVICE float4* parts_of(int i) const {
    if constexpr (!kSplit) return shared_.inbox[warp_][i];
    return shared_.inbox[fragment<true>(i).exists ? number_of(i) / kFragments * p_.splits : 0]
                        [number_of(i) % kFragments];
  }

  // From this lane's token and weight in the first fragment.
  template <bool kSplit>
  SENNIT_DEVICE int pairs_in_output(uint32_t token, uint32_t weight) const {
    int pairs = 0;
    SENNIT_UNROLL
    for (int i = 0; i < 2 * kOwn<kSplit>; ++i) {
      const Fragment own = fragment<kSplit>(i / 2);
      if (own.exists && token + own.token < p_.batch_tokens && weight + own.weight + i % 2 * 8 < p_.call.n)
        pairs |= 1 << i;
    }
    return pairs;
  }

  SENNIT_DEVICE void prepare_exchange() {
    const uint32_t first = warp_ / p_.splits * p_.splits;
    outbox_ = gpu::in_block(&shared_.inbox[first + rank_][0][gpu::lane()], warp_ - first);
    outbox_full_ = gpu::in_block(&shared_.inbox_full, warp_ - first);
    const uint32_t owned = (kConsumerWarps + p_.splits - 1 - rank_) / p_.splits;
    if (warp_ == 0 && gpu::elect_one())
      gpu::barrier_expect(shared_.inbox_full, owned * p_.splits * sizeof(shared_.inbox[0]));
    __syncwarp();
    asm volatile("" : "+r"(outbox_), "+r"(outbox_full_));
    gpu::cluster_wait();  // until the other blocks' inboxes exist
  }

  SENNIT_DEVICE void exchange(const Sums& sums, Values<true>& values) const {
    SENNIT_UNROLL
    for (int j = 0; j < kFragments; ++j)
      gpu::send_to_block(outbox_ + j * sizeof(shared_.inbox[0][0]), fragment_of(sums, j), outbox_full_);
    gpu::barrier_wait(shared_.inbox_full, 0);
    const auto part = [&](int i, int rank) {
      return parts_of<true>(i)[rank * kFragments * kLanes + gpu::lane()];
    };
    const auto plus = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
    SENNIT_UNROLL
    for (int i = 0; i < kOwn<true>; ++i) values[i] = plus(part(i, 0), part(i, 1));
    SENNIT_NO_UNROLL
    for (int rank = 2; rank < p_.splits; ++rank) {
      SENNIT_UNROLL
      for (int i = 0; i < kOwn<true>; ++i) values[i] = plus(values[i], part(i, rank));
    }
  }

  template <bool kSplit>
  SENNIT_DEVICE void finish(Values<kSplit>& values, ResultWriter& writer) const {
    if (needs_terms(p_.call)) apply_terms<kSplit>(values);
    if (is_plain_) return store_plain<kSplit>(values);
    store_turned<kSplit>(values, writer);
  }

  template <bool kSplit>
  SENNIT_DEVICE void apply_terms(Values<kSplit>& values) const {
    constexpr gpu::NamedBarrier<kConsumerWarps * kLanes> kConsumers{1};
    const int lane = gpu::afresh(gpu::lane());
    kConsumers.sync();
    SENNIT_UNROLL
    for (int i = 0; i < kOwn<kSplit>; ++i) {
      const Fragment own = fragment<kSplit>(i);
      if (!own.exists) continue;
      const auto apply = [&](float sum, int index) {
        const float2 terms = shared_.terms.weights[own.weight + lane / 4 + index / 2 * 8];
        return RowScale(shared_.terms.token_scales[own.token + lane % 4 * 2 + index % 2])
            .apply(sum, terms.x, terms.y);
      };
      values[i] = {apply(values[i].x, 0), apply(values[i].y, 1), apply(values[i].z, 2),
                   apply(values[i].w, 3)};
    }
    if constexpr (!kSplit) kConsumers.sync();  // before the next tile's terms
  }

  template <bool kSplit>
  SENNIT_DEVICE void store_plain(const Values<kSplit>& values) const {
    const int64_t pitch = int64_t{p_.call.batches} * p_.call.n;
    SENNIT_UNROLL
    for (int i = 0; i < 2 * kOwn<kSplit>; ++i) {
      const Fragment own = fragment<kSplit>(i / 2);
      const float4 v = values[i / 2];
      const uint32_t pair =
          gpu::transpose_pairs(i % 2 == 0 ? gpu::pack_bf16(v.x, v.y) : gpu::pack_bf16(v.z, v.w));
      if ((stored_ >> i & 1) != 0)
        gpu::store_global(reinterpret_cast<uint32_t*>(plain_ + own.token * pitch + own.weight + i % 2 * 8),
                          pair);
    }
  }

  // Everything else. Each fragment turns in the inbox: lane 16a + 4i + q takes value i of the four lanes
  // 16a + 4g + q, which are neighbours in a row of the output.
  template <bool kSplit>
  SENNIT_DEVICE void store_turned(const Values<kSplit>& values, ResultWriter& writer) const {
    const int lane = gpu::afresh(gpu::lane());
    __syncwarp();
    SENNIT_UNROLL
    for (int i = 0; i < kOwn<kSplit>; ++i) {
      if (fragment<kSplit>(i).exists) parts_of<kSplit>(i)[lane] = values[i];
    }
    __syncwarp();
    SENNIT_NO_UNROLL
    for (int i = 0; i < kOwn<kSplit> && fragment<kSplit>(i).exists; ++i) {
      const float* own = &parts_of<kSplit>(i)[lane / 16 * 16 + lane % 4].x + lane / 4 % 4;
      TileLines{p_, tile_}.store(writer, fragment<kSplit>(i).token + lane % 4 * 2 + lane / 4 % 2,
                                 fragment<kSplit>(i).weight + lane / 8 % 2 * 8 + lane / 16 * 4,
                                 {own[0], own[16], own[32], own[48]});
    }
  }

  const TiledProduct& p_;
  Shared& shared_;
  uint32_t rank_;
  uint32_t warp_;
  Tile tile_;
  bool is_plain_;
  gpu::bf16* plain_;  // where this lane would store a pair of the tile's first fragment
  int stored_;        // a bit for each pair that lies in the output
  uint32_t outbox_;   // in the owner's inbox
  uint32_t outbox_full_;
};

}  // namespace sennit::gemm::sm90::swapped
