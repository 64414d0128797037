// Step 1 for eight columns of one token, shared by the Hopper kernels so that they give the same bits.
#pragma once

#include "gpu/memory.cuh"
#include "ops/mhc/sm90/params.h"

namespace sennit::mhc::sm90 {

using gpu::Words;
using Quad = gpu::Vector<float, 4>;

inline constexpr int kVector = 8;  // the bf16 values in Words

// A thread's eight values of x. They may lie past the end of the batch or the row.
struct OwnX {
  uint32_t token;
  uint32_t column;
};

SENNIT_DEVICE Words pack(const float (&v)[kVector]) {
  return {gpu::pack_bf16(v[0], v[1]), gpu::pack_bf16(v[2], v[3]), gpu::pack_bf16(v[4], v[5]),
          gpu::pack_bf16(v[6], v[7])};
}

// `inputs` is the streams and then x; `mixes` is comb_mix and then post_mix.
SENNIT_DEVICE void mix_streams(const Words (&inputs)[kStreams + 1], const Quad (&mixes)[kStreams + 1],
                               Words (&rows)[kStreams]) {
  SENNIT_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      float low = __fmul_rn(mixes[kStreams][j], gpu::low_bf16(inputs[kStreams][pair]));
      float high = __fmul_rn(mixes[kStreams][j], gpu::high_bf16(inputs[kStreams][pair]));
      SENNIT_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        low = fmaf(mixes[i][j], gpu::low_bf16(inputs[i][pair]), low);
        high = fmaf(mixes[i][j], gpu::high_bf16(inputs[i][pair]), high);
      }
      rows[j][pair] = gpu::pack_bf16(low, high);
    }
  }
}

// R, from whichever inputs the op has. input(row) and mix(row) are in the order that mix_streams takes.
template <Source kSource, class Input, class Mix>
SENNIT_DEVICE void make_rows(Input input, Mix mix, Words (&rows)[kStreams]) {
  if constexpr (kSource == Source::kMix) {
    Words inputs[kStreams + 1];
    Quad mixes[kStreams + 1];
    SENNIT_UNROLL
    for (int row = 0; row <= kStreams; ++row) inputs[row] = input(row), mixes[row] = mix(row);
    mix_streams(inputs, mixes, rows);
  } else {
    SENNIT_UNROLL
    for (int j = 0; j < kStreams; ++j) rows[j] = input(kSource == Source::kExpand ? kStreams : j);
  }
}

template <Source kSource>
SENNIT_DEVICE constexpr bool reads_row(int row) {
  return kSource == Source::kMix || (row == kStreams) == (kSource == Source::kExpand);
}

template <Source kSource>
SENNIT_DEVICE constexpr int rows_read() {
  return reads_row<kSource>(0) * kStreams + reads_row<kSource>(kStreams);
}

// Row `row` of a token's inputs and of its mixes, in the order that mix_streams takes them.
SENNIT_DEVICE const gpu::bf16* input_row(const Params& p, int64_t token, int row) {
  return row == kStreams ? static_cast<const gpu::bf16*>(p.x) + token * p.hidden
                         : static_cast<const gpu::bf16*>(p.residual) + (token * kStreams + row) * p.hidden;
}

SENNIT_DEVICE const Quad* mix_row(const Params& p, int64_t token, int row) {
  return row == kStreams ? reinterpret_cast<const Quad*>(p.post_mix) + token
                         : reinterpret_cast<const Quad*>(p.comb_mix) + token * kStreams + row;
}

}  // namespace sennit::mhc::sm90
