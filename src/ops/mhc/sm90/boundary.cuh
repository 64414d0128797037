// The whole mHC boundary in one launch on Hopper and Blackwell, for 16-bit rows and four streams.
//
// fn is too large for one SM, and nothing may be read from DRAM twice. So H is cut into slices of 256
// columns and the tokens into tiles of 8, and every block works across the batch and along it at once:
//
//   producer (1 warp)    claims a work unit: one slice of every few tiles. It brings the consumers those
//                        tiles, and sends each token the sums that they make.
//   consumers (8 warps)  keep that slice of fn in their registers, work out R and project it.
//   Sinkhorn (1 warp)    draws whole tokens, awaits their sums, and turns them into mixes.
//   epilogue (6 warps)   loads those tokens, works out R again and stores it, and then collapses it into y.
//
// Step 1 is done twice, but only sums pass between blocks. So nothing needs a fence, and a token's rows
// are ready by the time that its weights are. Whichever side reads an input second finds it in L2.
//
// Why it cannot hang: a work unit waits for no other block, and a block that has run one goes on until all
// are claimed. So sums that are awaited belong to a unit that a running block has claimed or will claim. One
// block alone can get that far, and nobody waits for the tokens of a block that starts late.
//
// Why replay is a fresh run: packets carry an epoch from device memory, which is read after the previous
// kernel has finished and which every launch moves on.
//
// Why the bits never change: a sum is added up by warp and then by slice, and neither depends on the
// number of tokens, a token's row, the SM count or which block did what.
//
// The code lies in the order in which a token needs it, with the epilogue's many forms last.
#pragma once

#include "gpu/code_order.cuh"
#include "gpu/pdl.cuh"
#include "ops/mhc/sm90/consumer.cuh"
#include "ops/mhc/sm90/epilogue.cuh"
#include "ops/mhc/sm90/input.cuh"
#include "ops/mhc/sm90/producer.cuh"
#include "ops/mhc/sm90/sinkhorn.cuh"
#include "ops/mhc/sm90/solo.cuh"

namespace sennit::mhc::sm90 {

// Four warpgroups start with 128 registers a thread, and share them out anew. These shares spill nowhere.
template <Source kSource, bool kSolo>
constexpr int kConsumerRegisters =
    kSolo && (__CUDA_ARCH__ >= 1000 || (kIsFp16 && kSource == Source::kMix)) ? 160 : 168;

// While the previous kernel drains, pulls into L2 what the first tiles will read. Loading it would be
// wrong: that kernel may be the one that writes it. The first blocks' epilogue warps do it.
template <Source kSource>
SENNIT_DEVICE void warm_l2(const Arguments& a, int warp) {
  constexpr uint32_t kBlocks = 16;
  constexpr int kTokens = 64;
  constexpr uint32_t kLine = 128;
  const uint32_t blocks = min(gridDim.x, kBlocks);
  if (blockIdx.x >= blocks) return;
  const auto prefetch = [&](const void* data, uint32_t bytes) {
    SENNIT_NO_UNROLL
    for (uint32_t byte = ((warp * blocks + blockIdx.x) * kLanes + gpu::lane()) * kLine; byte < bytes;
         byte += kEpilogueWarps * blocks * kLanes * kLine) {
      gpu::prefetch_line(static_cast<const uint8_t*>(data) + byte);
    }
  };
  const Params& p = a.call;
  const uint32_t tokens = min(min(p.tokens, kTokens), a.plan.lead);
  prefetch(p.fn, p.outputs * kStreams * p.hidden * sizeof(float));
  prefetch(a.state, sizeof(State));
  prefetch(p.scale, sizeof(float));
  prefetch(p.base, p.outputs * sizeof(float));
  if (kSource == Source::kMix) {
    prefetch(p.post_mix, tokens * sizeof(Quad));
    prefetch(p.comb_mix, tokens * kStreams * sizeof(Quad));
  }
  if (p.norm_weight != nullptr) prefetch(p.norm_weight, p.hidden * (p.norm_type == Type::kFloat32 ? 4 : 2));
  if (kSource != Source::kResidual) prefetch(p.x, tokens * p.hidden * 2);
  if (kSource != Source::kExpand) prefetch(p.residual, tokens * kStreams * p.hidden * 2);
}

// With kSolo, solo.cuh's warps take the place of the epilogue and the Sinkhorn warp.
template <Source kSource, bool kSolo = false, class Input = ReadyInput>
SENNIT_DEVICE void boundary(const Arguments& a, Input input = {}) {
  Shared& shared = own_shared();
  const int warp = gpu::warp();
  if (warp == kProducerWarp && reads_row<kSource>(0)) gpu::prefetch_map(a.residual);
  if (warp == kProducerWarp && reads_row<kSource>(kStreams)) gpu::prefetch_map(a.x);
  init<kSolo>(a.plan, shared);

  SENNIT_FIRST_UNLESS (warp > kConsumerWarps - 1) {
    gpu::grow_registers<kConsumerRegisters<kSource, kSolo>>();
    input.before_consuming();
    consume<kSource>(a, shared, input);
    return input.after_consuming();
  }
  gpu::shrink_registers<2 * 128 - kConsumerRegisters<kSource, kSolo>>();
  if (warp < kProducerWarp && Input::kWarmsL2) warm_l2<kSource>(a, warp - kFirstEpilogueWarp);
  gpu::pdl_wait();
  SENNIT_FIRST_UNLESS (warp < kProducerWarp || (kSolo && warp == kSinkhornWarp)) {
    if (kSolo || warp == kProducerWarp) {
      input.before_tiles();
      return Producer<kSource>(a, shared).run();
    }
    input.before_sinkhorn();
    return run_sinkhorn_warp(a, shared);
  }
  if (kSolo)
    return SoloWarp<kSource>(a, shared, warp == kSinkhornWarp ? 0 : 1 + warp - kFirstEpilogueWarp).run();
  input.before_tokens();
  // The first two may get one more slice, so they are those that share a warp scheduler with no other.
  run_epilogue<kSource>(a, shared, (warp - kFirstEpilogueWarp + 4) % kEpilogueWarps, input);
  input.after_epilogue();
}

}  // namespace sennit::mhc::sm90
