// The epilogue of gate_up: SwiGLU, and its cast. The tensor cores rest meanwhile, so it has no exact
// division.
#pragma once

#include "ops/grouped/sm90/product.cuh"
#include "ops/moe/tokens.cuh"

namespace sennit::moe::sm90 {

using namespace grouped::sm90;

class HWriter {
 public:
  SENNIT_DEVICE HWriter(const ExpertsParams& p, const Tile& tile)
      : p_(p),
        is_shared_(tile.layer != 0),
        rows_(tile.rows),
        first_row_(tile.first_row),
        left_(tile.across * kBox),
        columns_((is_shared_ ? p.shared.width : p.routed.width) - left_) {}

#if SENNIT_MOST_ROWS == 128  // kWide

  // A lane has the gate and up of its own values, and a row lies in four lanes.
  SENNIT_DEVICE void write(const Epilogue& epilogue) const {
    if (!epilogue.has_rows()) return;
    uint32_t words[Epilogue::kChunks][2];  // two columns of each of two runs
    SENNIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      float h[kGroups][kGroup / 4];
      float amax[kGroups]{};
      SENNIT_UNROLL
      for (int i = 0; i < kBox / 4; ++i) {
        const int value = i / 2 * 4 + half * 2 + i % 2;
        const float own = swiglu(epilogue.sums[0][value], epilogue.sums[1][value], i / 4 * 16);
        h[i / 8][i % 8] = own;
        amax[i / 8] = fmaxf(amax[i / 8], fabsf(own));
      }
      const float of_all = is_fine() ? 0 : fmaxf(fmaxf(amax[0], amax[1]), fmaxf(amax[2], amax[3]));
      SENNIT_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const float scale = scale_of(gpu::lanes_max<4>(fmaxf(amax[group], of_all)));
        if (thread() % 4 == 0) store_scale(epilogue.row(half), group * kGroup, scale);
        const uint2 bytes = scaled_bytes(bits_as<Run>(h[group]), gpu::reciprocal(scale));
        words[group * 2][half] = bytes.x;
        words[group * 2 + 1][half] = bytes.y;
      }
    }
    epilogue.exchange([&](int chunk, int half) { return words[chunk][half]; },
                      [&](int, int row, int chunk, const gpu::Words& mixed) {
                        const auto four = [&](int lane, uint32_t run) {
                          return __byte_perm(mixed[lane], mixed[lane + 1], run);
                        };
                        gpu::store(
                            bytes_of(row) + left_ + chunk * 16,
                            gpu::Words{four(0, 0x5410), four(2, 0x5410), four(0, 0x7632), four(2, 0x7632)});
                      });
  }

#else

  SENNIT_DEVICE void write(Epilogue& epilogue) const {
    const bool interleaves = (is_shared_ ? p_.shared.down.type : p_.routed.down.type) == Type::kE2m1Pair;
    const int column = Epilogue::weight();
    epilogue.for_each_pair_of_runs([&](int row, const Run& gate, const Run& up) {
      Run h;
      SENNIT_UNROLL
      for (int i = 0; i < kRun; ++i) h.values[i] = swiglu(gate.values[i], up.values[i], column);
      const float scale = scale_of(group_amax(p_.cast_h, h));
      store_scale(row, column, scale);
      if (row < rows_)
        store_bytes(bytes_of(row), left_ + column, scaled_bytes(h, gpu::reciprocal(scale)), interleaves);
    });
  }

#endif

 private:
  // Within a few units in the last place, and zero past the width. These instructions keep a NaN.
  SENNIT_DEVICE float swiglu(float gate, float up, int column) const {
    constexpr float kLog2E = 1.44269504F;
    float power;
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(p_.limit));
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(p_.limit));
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -kLog2E));
    const float product = gate * gpu::reciprocal(1 + power) * up;
    return column < columns_ ? product : 0;
  }

  SENNIT_DEVICE bool is_fine() const { return p_.cast_h.block == quantize::Block::k1x32; }

  SENNIT_DEVICE float scale_of(float amax) const {
    const float scale = fmaxf(amax, kSmallestAmax) * (1 / fp8_largest(Type::kE4m3));
    return p_.cast_h.power_of_two != 0 ? ue8m0_value(ue8m0_ceil(scale)) : scale;
  }

  // If a group of the cast starts at that column.
  SENNIT_DEVICE void store_scale(int row, uint32_t column, float scale) const {
    const uint32_t side_log2 = p_.h.format.block.depth_log2;
    if (row < rows_ && column % (1U << side_log2) == 0)
      *reinterpret_cast<float*>(p_.cast_h.scale.at(first_row_ + row, (left_ + column) >> side_log2)) = scale;
  }

  SENNIT_DEVICE uint8_t* bytes_of(int row) const {
    return p_.cast_h.q +
           uint64_t{static_cast<uint32_t>(first_row_ + row)} * static_cast<uint32_t>(p_.cast_h.columns);
  }

  const ExpertsParams& p_;
  bool is_shared_;
  int rows_;
  int first_row_;
  int left_;
  int columns_;  // that exist from left_ on
};

}  // namespace sennit::moe::sm90
